"""Saves a request's outputs and its performance dump, for the command line and `DiffGenerator`."""

import json
import subprocess
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from impasto.errors import OutputError, RequestError
from impasto.media.formats import SavedKind, check_format, numbered, stem_for
from impasto.options import OutputOptions
from impasto.request import Request
from impasto.result import Result
from impasto.utils.files import check_writable, write_text


class OutputFiles:
    """The output files of one resolved request. Their paths are validated on construction, before any work is done."""

    def __init__(self, options: OutputOptions, request: Request, kind: SavedKind | None) -> None:
        count = len(request.outputs())
        self._options = options
        self._count = count
        self._saved = 0
        if options.perf_dump_path:
            check_writable(options.perf_dump_path)
        if options.save_output:
            path = options.folder / (uuid.uuid4().hex if options.file_name is None else options.file_name)
            if path.is_dir():
                raise OutputError(f"cannot write {path}, which is a folder; give a file name, or use --output-path")
            if options.perf_dump_path and options.perf_dump_path.resolve() == path.resolve():
                raise RequestError("is the output's own file; give another", "perf_dump_path")
            check_format(path, kind)
            check_writable(numbered(path, count - 1, count))

    def save(self, result: Result) -> list[list[Path]]:
        """Write a result, and return the files of each output. Numbering continues from one call to the next."""
        if not self._options.save_output:
            return [[] for _ in result.requests]
        self._count = max(self._count, len(result.requests))  # a pipeline may return more than it was asked for
        return [self._save(result, index) for index in range(len(result.requests))]

    def _save(self, result: Result, index: int) -> list[Path]:
        request, folder = result.requests[index], self._options.folder
        default_path = folder / f"{stem_for(request.prompts[0])}_{request.seed}_{uuid.uuid4().hex[:8]}"
        self._saved += 1
        if self._options.file_name is None:
            return result.save_output(index, default_path)
        try:
            return result.save_output(index, numbered(folder / self._options.file_name, self._saved - 1, self._count))
        except RequestError as error:  # the extension is wrong, and the pipeline did not declare its kind of output
            kept = result.save_output(index, default_path)
            raise OutputError(f"{error}; it is kept as {kept[0]}") from error

    def dump(
        self, metrics: Sequence[dict[str, Any]], duration_ms: float, prompt: object, model: str, load_ms: float = 0
    ) -> None:
        """Write SGLang's performance dump for jobs that took `duration_ms` together, after a load of `load_ms`."""
        if self._options.perf_dump_path is None:
            return
        stages = {name: sum(m["stages"][name] for m in metrics) for name in metrics[0]["stages"]}
        steps = [duration for m in metrics for duration in m["steps"]]
        first, last = metrics[0]["memory_snapshots"], metrics[-1]["memory_snapshots"]
        dump = {
            "timestamp": datetime.now(UTC).isoformat(),
            "request_id": metrics[0]["request_id"],
            "commit_hash": _commit_hash(),
            "tag": "cli_generate",
            "load_duration_ms": load_ms,
            "total_duration_ms": duration_ms,
            "steps": [{"name": name, "duration_ms": duration} for name, duration in stages.items()],
            "denoise_steps_ms": [{"step": step, "duration_ms": duration} for step, duration in enumerate(steps)],
            "memory_checkpoints": last | {"before_forward": first["before_forward"]},
            "ranks": [
                first | {name: sum(rank[name] for rank in (first, *later)) for name in ("denoiser_calls", "tokens")}
                for first, *later in zip(*(m["ranks"] for m in metrics), strict=True)
            ],
            "meta": {"prompt": prompt, "model": model},
        }
        write_text(self._options.perf_dump_path, json.dumps(dump, indent=2) + "\n")


def _commit_hash() -> str:
    """Return the commit of Impasto's own checkout, or "N/A" if it does not run from one."""
    git_dir = Path(__file__).parents[2] / ".git"
    try:
        command = ["git", "--git-dir", str(git_dir), "rev-parse", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "N/A"
