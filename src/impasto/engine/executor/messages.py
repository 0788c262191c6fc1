"""What rank 0 asks of a rank, itself included."""

from dataclasses import dataclass
from typing import Any, Literal

from impasto.accelerators.block_cache.cache import caching
from impasto.distributed.state import ParallelState
from impasto.engine.executor.run_state import CacheSync
from impasto.engine.metrics import tokens_in
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.models.lora.registry import Lora
from impasto.options import ModelOptions

# A trial is computed and dropped, and a comparison answers whether the sequence is divided rightly.
Purpose = Literal["result", "trial", "comparison"]


@dataclass(frozen=True)
class ModelInit:
    options: ModelOptions
    loras: list[Lora]


@dataclass(frozen=True)
class ExecuteMsg:
    purpose: Purpose
    is_half: bool  # the other team has the other rows
    denoiser: int
    attributes: dict[str, Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    ambient: Any
    lesson: CacheSync | None


@dataclass(frozen=True)
class FreeRunMsg:
    course: int


@dataclass(frozen=True)
class SleepMsg:
    asleep: bool


@dataclass(frozen=True)
class ExecuteResult:
    output: Any  # from the first rank of a team
    tokens: int = 0
    skipped: int = 0  # blocks


def carry_out(order: ExecuteMsg, call: DenoiserCall, seat: ParallelState) -> ExecuteResult:
    """`call` is this rank's own, for its denoiser, state and block cache."""
    args, kwargs, blocks = order.args, order.kwargs, call.blocks
    call.ambient.use_loras()
    if order.purpose == "comparison":
        return ExecuteResult(seat.divides_rightly(call.denoiser, lambda: call.invoke_plainly(args, kwargs)))
    if order.purpose == "trial":
        output = call.invoke_plainly(args, kwargs)
    else:
        if blocks:
            blocks.spread_over(seat.spread(both_teams=order.is_half))
        with caching(call.denoiser, [blocks]):
            output = call.invoke(args, kwargs, skips_blocks=blocks is not None)
    tokens = seat.own_tokens(call.denoiser) or tokens_in(call.denoiser, args, kwargs)
    speaks = seat.rank % seat.split.team_size == 0
    return ExecuteResult(output if speaks else None, tokens, blocks.skipped if blocks else 0)
