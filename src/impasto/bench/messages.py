"""The messages between `impasto bench model` and its workers, which answer each one with a reply or a `Fatal`.

Options travel as JSON text, since a path need not be UTF-8.
"""

from typing import Any

from impasto.bench.options import ContenderName
from impasto.runtime import child, ipc


class Admit(ipc.Message):
    """Asks for a contender's options to be checked, with no weights loaded."""

    name: ContenderName
    options: str


class Admitted(ipc.Message):
    """The offload options with which a contender fits."""

    offload: list[str]


class Load(ipc.Message):
    """Asks for a contender to be loaded. A process loads only one."""

    name: ContenderName
    options: str
    offload: list[str]


class Loaded(ipc.Message):
    """The seconds that loading took, and then the engine's own warm-up."""

    load: float
    warmup: float


class Run(ipc.Message):
    """Asks for one request. `changes` are its prompt and seed, and `file` is for its outputs."""

    changes: dict[str, Any]
    file: bytes | None


class Round(ipc.Message):
    """The measurements of one request, and what it ran with."""

    seconds: dict[str, float]  # of each stage, and of the "whole"
    peak_memory_mb: float  # since the process began
    warnings: list[str]
    sampling: dict[str, Any]  # with defaults filled in
    machine: list[str]
    discarded_seconds: float = 0  # spent before the timed request, on compiling in the background


ToWorker = Admit | Load | Run
FromWorker = Admitted | Loaded | Round | child.Fatal
