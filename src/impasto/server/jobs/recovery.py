"""Recovery: reading jobs back from their output folders, when the database has lost them."""

import itertools
import time
from pathlib import Path

from msgspec.structs import replace

from impasto.errors import ImpastoError, RequestError
from impasto.media.record import read_record
from impasto.server.jobs.outputs import OutputFolder
from impasto.server.jobs.record import ID, Record
from impasto.server.logs import log
from impasto.server.protocol import Data, Outcome, Output

REMEDY = "restore jobs.sqlite from a backup, or give --recover-jobs to rebuild it from the outputs"
_FORMATS = {"video": ("mp4",), "image": ("png", "jpeg", "webp")}  # of the jobs that a client can ask for by id
_FACTS = ("prompt", "seed", "width", "height", "num_frames", "fps", "num_inference_steps")


def recovered(outputs: OutputFolder, name: str, from_media: bool, has_named_keys: bool) -> Record | None:
    """Return the job in a folder. One from an earlier Impasto has no record, and is read only if `from_media`."""
    if not ID.fullmatch(name):
        return None
    if (record := outputs.record(name)) is None:
        if not from_media or (record := _from_media(outputs, name)) is None:
            return None
        if (known := outputs.unchecked_record(name)) and known.outcome and record.outcome:  # its last outputs are lost
            left = known.outcome.outputs[: len(record.outcome.outputs)]
            report = known.outcome.report | record.outcome.report
            record = replace(known, outcome=replace(known.outcome, outputs=left, report=report))
        elif has_named_keys:
            log.warning("%s is not recovered: without its record, nothing tells which key it belongs to", name)
            return None
    record.recovered_at = time.time()
    return record


def lost_database(folder: Path, state: str) -> ImpastoError:
    return ImpastoError(f"{folder} holds outputs, but its jobs.sqlite {state}; {REMEDY}")


def set_aside(database: Path) -> None:
    """Rename a database and its companion files, from which someone may still save more."""
    aside = f"{database.name}.damaged-{time.time_ns()}"
    for suffix in ("-shm", "-wal", ""):
        if (file := database.with_name(database.name + suffix)).exists():
            file.rename(database.with_name(aside + suffix))
            log.warning("Kept %s as %s", file, aside + suffix)


def report_unknown(outputs: OutputFolder, names: list[str]) -> None:
    if names:
        log.warning(
            "%s has %d entries (%.1f MB) that belong to no completed job, such as %s. They are not served, counted "
            "or deleted: try --recover-jobs, or remove them",
            *(outputs.path, len(names), sum(map(outputs.size, names)) / 2**20, names[0]),
        )


def _from_media(outputs: OutputFolder, id: str) -> Record | None:
    """Rebuild a record from what the files say of themselves. The model's name and the timings are not among it."""
    task, found = id.split("_")[0], list[Output]()
    for index in itertools.count():
        files = (outputs.file(id, index, format) for format in _FORMATS.get(task, ()))
        if (file := next((file for file in files if file.is_file()), None)) is None:
            break
        facts = _facts(file)
        if task == "video" and not ("seed" in facts and _is_whole(file)):
            return None
        found.append(Output(file.suffix[1:], b"", facts))
    if not found:
        return None
    written = (outputs.path / id).stat().st_mtime
    record = Record(id=id, model="unknown", created_at=written, ended_at=written, listed=task == "video")
    record.facts, record.outcome = {"quality": "auto"}, Outcome(found, {"warnings": ["recovered from its files"]})
    return record


def _is_whole(video: Path) -> bool:
    """Return whether an MP4 has every frame in its index. One that is cut short still opens, as that comes first."""
    import av

    try:
        with video.open("rb") as file, av.open(file, "r", format="mp4", metadata_errors="replace") as container:
            stream = container.streams.video[0]
            return sum(packet.size > 0 and not packet.is_corrupt for packet in container.demux(stream)) == stream.frames
    except (OSError, av.FFmpegError, IndexError):
        return False


def _facts(file: Path) -> Data:
    try:
        options = read_record(file)
    except RequestError:
        return {}
    assert isinstance(options, dict)
    return {name: options[name] for name in _FACTS if isinstance(options.get(name), str | int | float)}
