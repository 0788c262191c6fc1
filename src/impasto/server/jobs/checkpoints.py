"""The checkpoints of unfinished stored jobs, as files in the state folder.

Each job that has begun has a folder, with its progress and a file for each output. That is a series of entries, which
only the worker can interpret, each after its length and checksum. Nothing is synced, as reading stops at any damage.
"""

import asyncio
import shutil
import struct
import zlib
from collections.abc import AsyncIterator, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from impasto.server.jobs.record import ID
from impasto.server.logs import log
from impasto.server.pool.submitter import Checkpoints
from impasto.server.protocol import CheckpointEvent, JobEvent, JobSpec, Outcome, ProgressEvent, ResumedEvent
from impasto.utils.files import reason

_PROGRESS, _PROGRESS_BYTES = "progress", 256
_HEADER = struct.Struct("!QI")
_MAX_BACKLOG = 256 << 20  # bytes that wait for the disk
_RESERVE = 256 << 20  # bytes of the disk that are left for outputs


class CheckpointStore(Collector):
    """Reads and writes checkpoints on a thread of its own. A failure only ends that output's checkpoints."""

    def __init__(self, folder: Path, gigabytes: float) -> None:
        self.max_bytes = int(gigabytes * 2**30)
        self.bytes = 0
        self._folder = folder / "checkpoints"
        self._thread = ThreadPoolExecutor(1, "impasto-checkpoints")
        self._sizes: dict[Path, int] = {}
        self._ends: dict[Path, list[int]] = {}  # of each entry, in the files that may be extended
        self._queued_bytes = self._written_bytes = 0

    def keep_only(self, ids: Collection[str]) -> set[str]:
        """At the start, delete the checkpoints of all other jobs. Return the ids of those that had begun."""
        begun = {job.name for job in self._folder.glob("*") if ID.fullmatch(job.name)}
        for id in begun.difference(ids):
            shutil.rmtree(self._folder / id, ignore_errors=True)
        for file in (file for id in begun for file in self._folder.glob(f"{id}/[0-9]*")):
            with suppress(OSError):
                self._set_size(file, file.stat().st_size)
        return begun.intersection(ids)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("impasto_checkpoint_bytes", "Checkpoints of unfinished jobs on the disk", self.bytes)

    def begin(self, id: str) -> None:
        self._thread.submit(self._make_folder, id)

    def write_progress(self, id: str, progress: ProgressEvent) -> None:
        self._thread.submit(self._write_progress, self._folder / id / _PROGRESS, progress)

    def read_progress(self, id: str) -> ProgressEvent | None:
        """This reads the disk on the caller's thread, so it is for the server's start."""
        try:
            return msgspec.json.decode((self._folder / id / _PROGRESS).read_bytes(), type=ProgressEvent)
        except (OSError, msgspec.DecodeError):
            return None

    def write(self, id: str, event: CheckpointEvent) -> None:
        file = self._folder / id / str(event.output)
        if self._queued_bytes - self._written_bytes > _MAX_BACKLOG:
            self._thread.submit(self._stop, file, "the disk is too slow")
        else:
            self._queued_bytes += len(event.data)
            self._thread.submit(self._write, file, event.index, event.data)

    async def read(self, id: str) -> AsyncIterator[tuple[int, bytes]]:
        """Yield a job's whole entries in order, each with its output."""
        entries = self._read(id)
        while entry := await asyncio.wrap_future(self._thread.submit(next, entries, None)):
            yield entry

    def remove(self, id: str) -> None:
        self._thread.submit(self._remove, self._folder / id)

    async def flush(self) -> None:
        """Wait for the writes and removals that have been asked for."""
        await asyncio.wrap_future(self._thread.submit(lambda: None))

    def close(self) -> None:
        """Finish writing."""
        self._thread.shutdown()

    def _make_folder(self, id: str) -> None:
        with suppress(OSError):  # the first write reports it
            self._folder.mkdir(mode=0o700, exist_ok=True)
            (self._folder / id).mkdir(exist_ok=True)

    def _write_progress(self, file: Path, progress: ProgressEvent) -> None:
        """One write in place: a kill cannot cut it short, and unlike a rename it makes no file system sync."""
        with suppress(OSError), file.open("r+b" if file.exists() else "wb") as stream:
            stream.write(msgspec.json.encode(progress).ljust(_PROGRESS_BYTES))

    def _write(self, file: Path, index: int, data: bytes) -> None:
        self._written_bytes += len(data)
        if index == 0:
            self._ends[file] = []
        if (ends := self._ends.get(file)) is None or index > len(ends):
            return
        del ends[index:]
        start = ends[-1] if ends else 0
        end = start + _HEADER.size + len(data)
        try:
            with file.open("r+b" if index else "wb") as stream:
                stream.truncate(stream.seek(start))
                self._set_size(file, start)
                if self.bytes + end - start > self.max_bytes:
                    return self._stop(file, "all jobs together have reached --max-checkpoint-gb")
                if shutil.disk_usage(file).free < _RESERVE + len(data):
                    return self._stop(file, "the disk is nearly full")
                self._set_size(file, end)
                stream.writelines((_HEADER.pack(len(data), zlib.crc32(data)), data))
            ends.append(end)
        except OSError as error:
            self._stop(file, f"they cannot be written ({reason(error)})")

    def _stop(self, file: Path, cause: str) -> None:
        if self._ends.pop(file, None) is not None:
            log.warning("%s keeps no more checkpoints, as %s", file.parent.name, cause)

    def _read(self, id: str) -> Iterator[tuple[int, bytes]]:
        for file in sorted(file for file in self._sizes if file.parent.name == id and file.name.isdecimal()):
            ends = self._ends[file] = []
            with suppress(OSError), file.open("rb") as stream:
                while len(header := stream.read(_HEADER.size)) == _HEADER.size:
                    length, checksum = _HEADER.unpack(header)
                    if not 0 < length <= self._sizes.get(file, 0) - stream.tell():
                        break
                    if zlib.crc32(data := stream.read(length)) != checksum:
                        break
                    ends.append(stream.tell())
                    yield int(file.name), data

    def _remove(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        for file in [file for file in self._sizes.keys() | self._ends.keys() if file.parent == folder]:
            self.bytes -= self._sizes.pop(file, 0)
            self._ends.pop(file, None)

    def _set_size(self, file: Path, size: int) -> None:
        self.bytes += size - self._sizes.get(file, 0)
        self._sizes[file] = size


class JobCheckpoints:
    """One stored job's use of the store, over all its attempts."""

    def __init__(self, store: CheckpointStore, id: str, has_begun: bool) -> None:
        self.resumed_from_step: int | None = None  # in the current attempt
        self._store, self._id, self._has_begun = store, id, has_begun
        self.progress = store.read_progress(id) if has_begun and store.max_bytes else None  # that an attempt resumes at
        self._reported: ProgressEvent | None = None
        self._resumes = self._is_removed = False

    def next_attempt(self, spec: JobSpec) -> tuple[JobSpec, Checkpoints | None]:
        """Return the spec with what the worker must know of checkpoints, and the entries to send ahead of it."""
        self._resumes, self.resumed_from_step = self._has_begun, None
        saved = self if self._resumes and self._store.max_bytes else None
        admitted = spec.is_admitted or self._has_begun  # a job that was stored unvalidated is validated when it begins
        return replace(spec, checkpoint_bytes=self._store.max_bytes, resumes=self._resumes, is_admitted=admitted), saved

    def __aiter__(self) -> AsyncIterator[tuple[int, bytes]]:
        """Read the entries from the start, as an attempt that a swap took back is sent again."""
        return self._store.read(self._id)

    def on_event(self, event: JobEvent) -> None:
        if self._is_removed:
            return
        if not self._has_begun and isinstance(event, ProgressEvent | CheckpointEvent):
            self._has_begun = True
            self._store.begin(self._id)
        if isinstance(event, CheckpointEvent):
            self._store.write(self._id, event)
            if self._reported and self._reported != self.progress:
                self.progress = self._reported
                self._store.write_progress(self._id, self.progress)
        elif isinstance(event, ProgressEvent):
            self._reported = event
        elif isinstance(event, ResumedEvent):
            self.resumed_from_step = max(event.step, self.resumed_from_step or 0)

    def explain(self, outcome: Outcome) -> Outcome:
        """Say that the job started over, if it was interrupted on a worker that keeps no checkpoints."""
        if not self._resumes or "resumed_from_step" in outcome.report:
            return outcome
        cause = "a stage graph keeps no checkpoints" if self._store.max_bytes else "--max-checkpoint-gb is 0"
        warnings = [*outcome.report.get("warnings", ()), f"the job was interrupted, and started over, as {cause}"]
        return replace(outcome, report=outcome.report | {"resumed_from_step": 0, "warnings": warnings})

    def remove(self) -> None:
        self._is_removed = True
        self._store.remove(self._id)
