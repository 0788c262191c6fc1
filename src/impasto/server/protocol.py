"""What passes between the HTTP process and its worker: plain data and bytes, in the frames of `runtime/ipc.py`."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import msgspec

Data = dict[str, Any]
Emit = Callable[[str, Data], None]  # the kind of an event, and its data

DONE, FAILED = "done", "failed"  # one of these is the last event of a job, and the answer to a question
ACCEPTED, PROGRESS, PREVIEW = "accepted", "progress", "preview"
CHUNK = "chunk"  # a piece of a graph's answer
# Of no job: the stages that are `down`, whether one is `stranded`, and after a death, who `died` and its `status`.
STAGES = "stages"
PARCEL = "parcel"  # a piece of a file, before the start
# The endings of those diffusers_kwargs that an order holds as bytes.
IMAGE_KEYS = ("image", "images", "mask", "references")


class Message(msgspec.Struct, array_like=True):
    kind: str
    id: str = ""
    data: Data = {}


class JobSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """A job as a route asks for it. Those of unfinished jobs are stored, so a change here is a change of schema."""

    task: str  # image, video or audio; for a graph chat, speech, transcribe, voice or graph
    values: Data
    names: dict[str, str] = {}  # what the client calls a value, where that differs, for errors
    format: str = ""
    compression: int | None = None
    priority: int = 0
    stream: bool = False  # whether to say that it is accepted
    progress: bool = False
    previews: int = 0


class Output(msgspec.Struct, frozen=True):
    format: str
    data: bytes
    facts: Data  # its seed, size and length
    thumbnail: bytes = b""


class Outcome(msgspec.Struct, frozen=True):
    outputs: list[Output]
    report: Data  # times, counts and warnings


class Service(Protocol):
    """What a worker serves. It is made from plain settings, and is warm once it is made."""

    def describe(self) -> Data:
        """What /v1/models says of it."""

    def admit(self, order: JobSpec) -> Data:
        """Check an order. Gives `pinned`, the values that make a rerun the same, and `facts` about its outputs."""

    def submit(self, id: str, order: JobSpec, emit: Emit) -> None:
        """Check an order and start it. `emit` never blocks, and any thread may call it."""

    def cancel(self, id: str) -> None:
        """Stop a job, if there is such a one. Must not block."""

    def stats(self) -> Data: ...

    def sleep(self) -> None: ...

    def wake(self) -> None: ...


@runtime_checkable
class Staged(Protocol):
    """A service with processes of its own, which may die while the worker lives."""

    def watch(self, emit: Emit) -> None:
        """Emit STAGES now, and at each change."""


unframe = msgspec.msgpack.Decoder(Message).decode
