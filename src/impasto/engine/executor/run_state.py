"""What rank 0 remembers of one run between its denoiser calls."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from impasto.accelerators.block_cache.cache import CacheStepInfo
from impasto.engine.batching.speculative_cfg import SpeculativeCFG
from impasto.engine.metrics import RunMetrics
from impasto.engine.pipeline.denoiser_call import DenoiserCall, call_layout
from impasto.request import CACHE_FIELDS, Request

_numbers = itertools.count()


@dataclass(frozen=True)
class CacheSync:
    """What a team's copies of the run's block cache have missed, up to the call at hand."""

    course: int
    settings: Request | None  # the first time
    keeps_guess: bool  # the last guess was right, so what it did to the cache stands
    cues: list[tuple[int, CacheStepInfo]]  # each with the number of its denoiser
    guessed: CacheStepInfo | None  # of the call at hand, if that is a guess


class DistributedRunState:
    def __init__(self, request: Request, meter: RunMetrics) -> None:
        self.id = next(_numbers)
        self.meter = meter
        self.on_end: Callable[[int], None] | None = None
        self._settings = Request().but(**{name: getattr(request, name) for name in (*CACHE_FIELDS, "boundary_ratio")})
        self._warnings: dict[str, None] = {}
        self._pairing = SpeculativeCFG()
        self._step, self._position = -1, 0  # of the current call, and its place among its step's
        self._guesses: list[DenoiserCall] = []  # at the step's calls after the first
        self._guessed: tuple[CacheStepInfo | None, int] = (
            None,
            0,
        )  # the last that ran: its cue, and the blocks that it skipped
        self._homes: dict[Hashable, int] = {}
        self._cues: list[tuple[int, CacheStepInfo]] = []
        self._told = [0, 0]  # how many of those each team has had
        self._keeps_guess = False

    def reach(self, step: int) -> None:
        """Before each call."""
        self._step, self._position = step, self._position + 1 if step == self._step else 0

    def note(self, denoiser: int, call: DenoiserCall) -> None:
        if call.blocks:
            self._cues.append((denoiser, call.blocks.cue))

    def home(self, call: DenoiserCall) -> int:
        """The team for a call that is not halved. A branch's history in the block cache stays with one."""
        turn = self._position % 2
        return self._homes.setdefault(call.blocks.cue.branch, turn) if call.blocks else turn

    def recall(self, call: DenoiserCall) -> object:
        """The output, if the second team has guessed this call."""
        output = self._pairing.answer(call, self._step) if self._step >= 0 else None
        if self._position == 0:
            self._guesses, call.guesses = list(call.guesses), ()
        if output is None or call.blocks is None:
            return output
        cue, skipped = self._guessed
        if cue != call.blocks.cue:
            return None
        self._keeps_guess, self._told[1], call.blocks.skipped_elsewhere = True, len(self._cues), skipped
        return output

    def next_guess(self, call: DenoiserCall) -> tuple[DenoiserCall, CacheStepInfo | None] | None:
        """At the call after this one, with the cue that its block cache would be given."""
        if self._position >= len(self._guesses):
            return None
        guess = self._guesses[self._position]
        if call.blocks is None:
            return guess, None
        layout = call_layout(guess.denoiser, guess.args, guess.kwargs)
        alike = sum(cue.branch[0] == layout for _, cue in self._cues[-self._position - 1 :])
        cue = call.blocks.cue._replace(branch=(layout, alike + 1))
        return (guess, cue) if self._homes.get(cue.branch) == 1 else None

    def guessed(self, cue: CacheStepInfo | None, skipped: int) -> None:
        self._guessed = cue, skipped

    def lesson(self, team: int, guessed: CacheStepInfo | None) -> CacheSync:
        told, keeps_guess = self._told[team], team == 1 and self._keeps_guess
        return CacheSync(self.id, None if told else self._settings, keeps_guess, self._cues[told:], guessed)

    def taught(self, team: int) -> None:
        """Its lesson has been sent."""
        self._told[team] = len(self._cues)
        self._keeps_guess &= team != 1

    def warn(self, message: str) -> None:
        self._warnings[message] = None

    def warnings(self, ranks: int) -> list[str]:
        if self._warnings or not 0 < (working := len(self.meter.ranks)) < ranks:
            return list(self._warnings)
        return [f"enable_cfg_parallel: this request has one guidance branch, so {working} of {ranks} ranks worked"]

    def end(self) -> None:
        if self.on_end and any(self._told):
            self.on_end(self.id)
