"""Running a denoiser call on the ranks, in place of a batch on one.

Guidance's branches are found as they come. Where they are the rows of one call, each team takes half. Where they are
calls in a row, the second team computes a guess at the next (see `pairing.py`).
"""

import functools
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from impasto.accelerators.block_cache.cache import CacheStepInfo
from impasto.distributed.message import NotDataError
from impasto.distributed.state import ParallelState
from impasto.distributed.worker_group import WorkerGroup
from impasto.engine.batching.batchable_args import ArgPath
from impasto.engine.batching.builder import Answer, BatchBuilder
from impasto.engine.batching.verifier import row_guesses
from impasto.engine.executor.messages import ExecuteMsg, ExecuteResult, FreeRunMsg, Purpose, carry_out
from impasto.engine.executor.run_state import DistributedRunState
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.errors import RequestError
from impasto.models.devices import out_of_memory
from impasto.models.lora.layers import forwards_without_loras
from impasto.models.model import Model
from impasto.utils.tensors import errors, quantizes_activations, synchronize, tensors_in

_PLAIN = torch.Tensor, int, float, str, type(None), np.generic, np.ndarray, torch.dtype
_ALWAYS_WORKS = "use one rank, or two with --enable-cfg-parallel"


@dataclass(frozen=True)
class _Share:
    """One team's work."""

    call: DenoiserCall
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None  # if not the call's own
    guessed: CacheStepInfo | None = None


class DistributedExecutor(BatchBuilder):
    def __init__(self, crew: WorkerGroup, seat: ParallelState, model: Model) -> None:
        super().__init__(1, 0, model.device)
        self.obstacles = ("each call is spread over the ranks instead",)
        self._crew, self._seat, self._split = crew, seat, crew.split
        self._denoisers = model.denoisers
        self._layers = {id(d): list(d.modules()) for d in model.denoisers}
        self._forwards = {key: forwards_without_loras(layers) for key, layers in self._layers.items()}
        self._verdicts: Callable[[Hashable], dict[str, Any]] = functools.lru_cache(maxsize=256)(lambda form: {})

    def run(self, batch: Sequence[DenoiserCall], contended: bool) -> list[Answer]:
        (call,), started = batch, time.perf_counter()
        try:
            output = self._deal(call, call.course)
            if contended:
                synchronize(self._device)
                call.seconds = time.perf_counter() - started
        except Exception as error:
            return [Answer(error=error)]
        return [Answer(output)]

    def _deal(self, call: DenoiserCall, course: DistributedRunState) -> Any:
        course.on_end = self._forget
        course.note(self._denoisers.index(call.denoiser), call)
        if (reason := self._why_unsendable(call)) is None:
            try:
                return self._share_out(call, course)
            except NotDataError as error:  # a subclass, a key or a container; nothing of it was sent
                reason = f"this pipeline passes the denoiser a {error.name}"
        if self._split.team_size > 1:
            raise RequestError(f"{reason}, which other ranks cannot follow; {_ALWAYS_WORKS}", "num_gpus")
        course.warn(f"enable_cfg_parallel: {reason}, so rank 0 made those calls alone")
        return self._compute({0: _Share(call)})[0].output

    def _share_out(self, call: DenoiserCall, course: DistributedRunState) -> Any:
        if self._split.sequence > 1 and not self._divides_rightly(call):
            cause = "with this request's inputs, a divided sequence gives another result"
            raise RequestError(f"{cause}; {_ALWAYS_WORKS}", "sp_degree")
        if self._split.guidance == 1:
            return self._compute({0: _Share(call)})[0].output
        if call.rows.count > 1 and (stacked := self._halving(call)):
            return self._in_halves(call, stacked, "result")
        if call.rows.count > 1:
            course.warn("enable_cfg_parallel: this denoiser's rows give another result apart, so they were not parted")
        return self._in_turn(call, course)

    def _in_turn(self, call: DenoiserCall, course: DistributedRunState) -> Any:
        if (output := course.recall(call)) is not None:
            return output
        if (home := course.home(call)) == 1 or (following := course.next_guess(call)) is None:
            done = self._compute({home: _Share(call)})[home]
            if home and call.blocks:
                call.blocks.skipped_elsewhere = done.skipped
            return done.output
        guess, cue = following
        answers = self._compute({0: _Share(call), 1: _Share(guess, guessed=cue)}, optional=1)
        if 1 in answers:
            guess.output = answers[1].output
            course.guessed(cue, answers[1].skipped)
        return answers[0].output

    def _in_halves(self, call: DenoiserCall, stacked: frozenset[ArgPath], purpose: Purpose) -> Any:
        answers = self._compute({team: _Share(call, call.rows.half(team, stacked)) for team in (0, 1)}, purpose)
        return call.rows.stitched(answers[0].output, answers[1].output)

    def _halving(self, call: DenoiserCall) -> frozenset[ArgPath] | None:
        """The arguments to halve, as a trial has shown. None if no way gives the whole call's output."""
        if "halving" not in (verdicts := self._verdicts(call.form)):
            whole = self._compute({0: _Share(call)}, "trial")[0].output
            if not all(tensor.isfinite().all() for tensor in tensors_in(whole)):
                return None  # which says nothing of other calls
            verdicts["halving"] = next((g for g in row_guesses(call.rows) if self._halves_match(call, g, whole)), None)
        stacked: frozenset[ArgPath] | None = verdicts["halving"]
        return stacked

    def _halves_match(self, call: DenoiserCall, stacked: frozenset[ArgPath], whole: Any) -> bool:
        try:
            halves = self._in_halves(call, stacked, "trial")
            return all(error <= 1 for error in errors(halves, whole, quantizes_activations(call.denoiser)))
        except Exception as error:
            if self._crew.fault or out_of_memory(error) or isinstance(error, NotDataError):
                raise
            return False

    def _divides_rightly(self, call: DenoiserCall) -> bool:
        # Which ranks get a token more than the rest matters to masks.
        tensors, shares = tensors_in((call.args, call.kwargs)), self._split.sequence
        verdicts = self._verdicts((call.form, tuple(size % shares for t in tensors for size in t.shape)))
        if "dividing" not in verdicts:
            verdicts["dividing"] = self._compute({0: _Share(call)}, "comparison")[0].output
        return bool(verdicts["dividing"])

    def _compute(
        self, shares: Mapping[int, _Share], purpose: Purpose = "result", optional: int | None = None
    ) -> dict[int, ExecuteResult]:
        """Each team's answer. If the `optional` team fails, it is left out."""
        split, first = self._split, next(iter(shares.values()))
        orders = {team: self._order(team, share, purpose) for team, share in shares.items()}
        teams = [split.team(team) for team in shares]
        decide_together = first.arguments is not None and first.call.blocks is not None
        answers = self._crew.ask(
            {rank: order for team, order in orders.items() for rank in split.team(team) if rank},
            functools.partial(carry_out, orders[0], first.call, self._seat) if 0 in shares else None,
            [range(split.ranks)] if decide_together else teams,
        )
        for team, order in orders.items():
            if order.lesson:
                first.call.course.taught(team)
        done = {}
        for team, ranks in zip(shares, teams, strict=True):
            if error := next((answers[rank] for rank in ranks if isinstance(answers[rank], Exception)), None):
                if team == optional:
                    continue
                raise error
            done[team] = answers[ranks[0]]
            for rank in ranks if purpose == "result" else ():
                first.call.course.meter.computed(rank, answers[rank].tokens)
        self.sizes[1] += purpose == "result"
        return done

    def _order(self, team: int, share: _Share, purpose: Purpose) -> ExecuteMsg:
        call = share.call
        args, kwargs = share.arguments or (call.args, call.kwargs)
        lesson = call.course.lesson(team, share.guessed) if call.blocks and purpose == "result" else None
        number, is_half = self._denoisers.index(call.denoiser), share.arguments is not None
        return ExecuteMsg(purpose, is_half, number, call.attributes, args, kwargs, call.ambient.exported(), lesson)

    def _why_unsendable(self, call: DenoiserCall) -> str | None:
        key = id(call.denoiser)
        if call.ambient.swaps_processors or forwards_without_loras(self._layers[key]) != self._forwards[key]:
            return "this pipeline alters the denoiser's layers as it runs"
        arguments = call.args, call.kwargs, call.attributes
        if objects := [leaf for leaf in tree_leaves(arguments) if not isinstance(leaf, _PLAIN)]:
            return f"this pipeline passes the denoiser a {type(objects[0]).__name__}"
        return None

    def _forget(self, course: int) -> None:
        self._crew.tell(FreeRunMsg(course))
