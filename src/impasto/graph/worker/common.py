"""Start-up and error reporting, for a stage process of any rank."""

import os
import sys
import traceback

from msgspec.structs import replace

from impasto.errors import ImpastoError, RequestError, one_line
from impasto.graph.spec import StageSpec
from impasto.graph.transport.codec import NotPlainError
from impasto.runtime.child import Failure, encodable
from impasto.runtime.process import own_host


def adopt_paths(import_path: list[str], workdir: str | None) -> None:
    """Take the client's import path, and its working directory if this machine has that too."""
    sys.path[:] = dict.fromkeys([*import_path, *sys.path])
    if workdir and os.path.isdir(workdir):
        os.chdir(workdir)


def with_own_host(stage: StageSpec) -> StageSpec:
    """Fill in this process's address. On a cluster, only the process knows which node it was given."""
    return replace(stage, relay=replace(stage.relay, host=own_host()))


def select_gpu(stage: StageSpec, memory_fractions: dict[int, float]) -> None:
    """Make the stage's GPU this thread's current device, and cap the process's VRAM if a fraction is given."""
    if stage.gpu is None:
        return
    import torch

    if stage.gpu >= (count := torch.cuda.device_count()):
        cause = f"GPU {stage.gpu} is not available, as torch finds {count}"
        raise RequestError(f"{cause}; choose another, or drop it to use the CPU", f"stages.{stage.name}.gpu")
    try:
        torch.cuda.set_device(stage.gpu)
    except RuntimeError as error:
        cause = f"GPU {stage.gpu} cannot be used ({one_line(error)})"
        raise RequestError(f"{cause}; see `impasto info`, or drop it", f"stages.{stage.name}.gpu") from error
    if fraction := memory_fractions.get(stage.gpu):
        torch.cuda.set_per_process_memory_fraction(fraction, stage.gpu)


def to_failure(prefix: str, error: BaseException) -> Failure:
    """Convert an error for the client. A RequestError keeps its own wording; any other follows `prefix`."""
    trace = encodable("".join(traceback.format_exception(error)))
    if isinstance(error, RequestError):
        return Failure(encodable(error.reason), True, error.field and encodable(error.field), trace)
    kind = "" if isinstance(error, ImpastoError | NotPlainError) or not str(error) else f"{type(error).__name__}: "
    return Failure(encodable(f"{prefix}: {kind}{one_line(error)}"), trace=trace)
