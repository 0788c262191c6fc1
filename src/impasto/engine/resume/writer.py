"""Writes one output's entries, those of quick calls in groups, since a write costs much the same whatever it holds."""

import time

import msgspec

from impasto.engine.resume.job_log import JobLog

_HELD_SHARE = 1 / 20  # of the calls so far; a kill repeats them, with the one that it cuts short


class GroupWriter:
    """Adds checkpoints to an output's. Each is a list of entries."""

    def __init__(self, job: JobLog, output: int, resumes: bool) -> None:
        """Unless it `resumes`, the first write voids the earlier checkpoints."""
        earlier = job.saved.get(output, ()) if job.saved and resumes else ()
        self._job, self._output = job, output
        self._index, self._bytes = len(earlier), sum(map(len, earlier))
        self._held: list[msgspec.Raw] = []
        self._written_at = time.monotonic()

    @property
    def is_full(self) -> bool:
        return self._bytes > self._job.max_bytes

    def add(self, entry: msgspec.Struct, calls: int, may_hold: bool) -> None:
        """`calls` counts the output's calls so far, restored ones included."""
        self._held.append(msgspec.Raw(msgspec.msgpack.encode(entry)))  # now, as the pipeline may write into its tensors
        is_recent = time.monotonic() - self._written_at < self._job.group_seconds
        if may_hold and is_recent and len(self._held) <= _HELD_SHARE * calls:
            return
        self._job.write(self._output, self._index, data := msgspec.msgpack.encode(self._held))
        self._index, self._bytes = self._index + 1, self._bytes + len(data)
        self._held, self._written_at = [], time.monotonic()
