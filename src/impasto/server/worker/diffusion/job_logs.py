"""Connects a job's checkpoints in the engine with the HTTP process, which stores them."""

from impasto.engine.resume.job_log import JobLog, identity_of
from impasto.external.checkpoint import ExternalCheckpoint
from impasto.models.checkpoint import Checkpoint
from impasto.request import Request
from impasto.server.protocol import CheckpointEvent, Emit, JobSpec, ResumedEvent

_GROUP_SECONDS = 0.5  # a write costs the two processes about a millisecond


class JobLogs:
    """Gathers the entries that arrive ahead of a job that resumes, and makes each job's `JobLog`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        if not isinstance(checkpoint, ExternalCheckpoint):  # whose files may have to be hashed whole
            checkpoint.fingerprint  # noqa: B018 (read it while the files are those that were loaded)
        self._received: dict[str, dict[int, list[bytes]]] = {}

    def receive(self, id: str, output: int, data: bytes) -> None:
        self._received.setdefault(id, {}).setdefault(output, []).append(data)

    def drop(self, id: str) -> None:
        self._received.pop(id, None)

    def log_for(self, id: str, spec: JobSpec, request: Request, emit: Emit) -> JobLog | None:
        if not spec.checkpoint_bytes:
            return None
        return JobLog(
            identity_of(self._checkpoint, request),
            write=lambda output, index, data: emit(CheckpointEvent(output, index, data)),
            max_bytes=spec.checkpoint_bytes,
            saved=self._received.get(id, {}) if spec.resumes else None,
            on_resumed=lambda step: emit(ResumedEvent(step)),
            group_seconds=_GROUP_SECONDS,
        )
