"""The messages between rank 0 and the other ranks."""

from dataclasses import dataclass
from typing import Literal

from impasto.accelerators.block_cache.cache import CacheStepInfo
from impasto.accelerators.block_cache.notes import CacheNote
from impasto.accelerators.block_cache.settings import BlockConfig
from impasto.engine.pipeline.torch_state import TorchModes
from impasto.models.attention.settings import AttentionKernels
from impasto.models.lora.registry import Lora
from impasto.options import ModelOptions
from impasto.utils.tensors import Args, Kwargs

# "result" is a real call. "trial" is computed only to be compared, and leaves the block cache alone.
# "verify_sequence" asks whether the call gives the same output with its sequence divided and undivided.
Purpose = Literal["result", "trial", "verify_sequence"]


@dataclass(frozen=True)
class ModelInit:
    """Tells a new rank which model to load."""

    options: ModelOptions
    loras: list[Lora]


@dataclass(frozen=True)
class CacheSync:
    """The calls that a CFG group's copies of a run's block cache have not seen yet, up to the current one."""

    run_id: int
    settings: BlockConfig | None  # only in the first message of a run
    keeps_speculation: bool  # the last speculative call was right, so its effect on the cache stands
    calls: list[CacheStepInfo]
    speculative: CacheStepInfo | None  # the current call, if that is speculative


@dataclass(frozen=True)
class ExecuteMsg:
    """Asks a rank to compute its part of a denoiser call."""

    purpose: Purpose
    is_half: bool  # the other CFG group has the other half of the rows
    denoiser: int  # its position in Model.denoisers
    attributes: Kwargs
    args: Args
    kwargs: Kwargs
    modes: TorchModes
    cache_sync: CacheSync | None
    attention: AttentionKernels | None


@dataclass(frozen=True)
class ExecuteResult:
    """A rank's reply to an ExecuteMsg."""

    output: object  # only from the first rank of a CFG group
    tokens: int = 0
    skipped_blocks: int = 0
    cache_note: CacheNote | None = None


@dataclass(frozen=True)
class FreeRunMsg:
    """Tells a rank to drop the block cache of a run that has ended. It has no reply."""

    run_id: int


@dataclass(frozen=True)
class SleepMsg:
    """Asks a rank to move its weights to host memory, or back."""

    asleep: bool


@dataclass(frozen=True)
class ReleaseMsg:
    """Asks a rank to return the memory that its allocator has cached."""
