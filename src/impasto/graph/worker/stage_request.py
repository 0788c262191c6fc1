"""One request at one stage: what has come, and whether that is enough to run."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Literal

from impasto.errors import GenerationError
from impasto.graph.hooks import chosen
from impasto.graph.spec import StageSpec
from impasto.graph.transport.link import Ack, Header


class StageRequest:
    """Guarded by its inbox's lock."""

    def __init__(self, spec: StageSpec, header: Header, lock: threading.Lock) -> None:
        self._spec = spec
        self.number, self.request_id = header.number, header.request_id
        self.state: Literal["waiting", "queued", "running", "done"] = "waiting"
        self.cancelled = threading.Event()
        self.changed = threading.Condition(lock)
        self.queued_at = 0.0
        self.request: list[Any] = []  # the client's payload, once it is here
        self.payloads: dict[str, Any] = {}
        self.complete = False  # the payloads are all that it waits for
        self.chunks: deque[Any] = deque()
        self.streamed = False
        self.failed = False
        self._heard: set[str] = set()
        self._wanted: list[str] | None = None
        self._endings: dict[str, str] = {}
        self._payload_acks: list[Ack] = []
        self._chunk_acks: deque[Ack] = deque()  # of the newest chunks

    def add(self, source: str, header: Header, value: Any, ack: Ack, choose: Callable[..., Any] | None) -> None:
        if header.kind == "chunk" and self.state != "done":
            self.chunks.append(value)
            self._chunk_acks.append(ack)
            self.streamed = True
            return
        self._payload_acks.append(ack)
        if header.kind == "payload" and self.complete and not self._spec.joins:
            raise GenerationError(f"a second payload came, from {source}; join them with wait_for and merge_fn")
        if self.state == "done":
            return
        if header.kind == "request":
            self.request = [value]
        elif header.kind not in ("payload", "skip"):
            self._endings[source] = header.kind
        elif not self.complete:
            self._heard.add(source)
            if header.kind == "payload":
                self.payloads[source] = value
                if choose and self._wanted is None and (answer := choose(self.request_id, source, value)) is not None:
                    self._wanted = chosen(answer, self._spec.senders, "wait_for_fn")
            self._join()

    def _join(self) -> None:
        wanted = (self._wanted or self._spec.senders) if self._spec.joins else list(self.payloads)
        missing = [source for source in wanted if source not in self.payloads]
        if wanted and not missing:
            self.payloads = {source: self.payloads[source] for source in wanted}
            self.complete = True
        elif self.payloads and len(self._heard) == len(self._spec.senders):
            cause = f"it waits for {', '.join(missing)}, which this request's route left out"
            raise GenerationError(f"{cause}; have a wait_for_fn name only the stages that run")

    @property
    def streams_over(self) -> bool:
        return len(self._endings) == len(self._spec.streamers)

    @property
    def cut(self) -> bool:
        """Its streams are over, and stream_done_to_fn left it out."""
        return self.streams_over and "cut" in self._endings.values() and "end" not in self._endings.values()

    @property
    def left_out(self) -> bool:
        if self.cut:
            return True
        if self._spec.senders:
            return not self.complete and not self.payloads and len(self._heard) == len(self._spec.senders)
        return self.streams_over and "end" not in self._endings.values()

    @property
    def ready(self) -> bool:
        if self._spec.starts_on_chunk and self.streamed:
            return True
        return self.complete if self._spec.senders else self.streams_over

    def next_chunk(self) -> Any:
        if len(self._chunk_acks) == len(self.chunks):
            self._chunk_acks.popleft()()
        return self.chunks.popleft()

    def give_credits(self, chunks_too: bool = True) -> None:
        while self._payload_acks:
            self._payload_acks.pop()()
        while chunks_too and self._chunk_acks:
            self._chunk_acks.popleft()()

    def clear(self) -> None:
        self.state = "done"
        self.give_credits()
        self.request, self.payloads = [], {}
        self.chunks.clear()
        self.changed.notify_all()
