"""Runs the contenders of `impasto bench model`, each in its own process. This module must not import torch."""

import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from impasto.bench.contenders import Contender
from impasto.bench.messages import Admit, Admitted, FromWorker, Load, Loaded, Round, Run, ToWorker
from impasto.bench.options import DEFAULT_ROUNDS, ComparisonOptions
from impasto.errors import ImpastoError, RequestError
from impasto.request import Request
from impasto.runtime.child import Fatal
from impasto.runtime.logged_process import LoggedProcess
from impasto.utils.psnr import psnr

Reply = TypeVar("Reply", bound=FromWorker)


@dataclass
class Measurement:
    """All that is known of one contender. Times are in seconds."""

    contender: Contender
    offload: list[str] = field(default_factory=list)
    load: float = 0
    warmup: float = 0  # the engine's own, and the untimed requests
    rounds: list[Round] = field(default_factory=list)
    psnrs: list[float] = field(default_factory=list)  # of each output, against the baseline's
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


class _Worker(LoggedProcess[FromWorker, ToWorker]):
    def __init__(self, python: str | None) -> None:
        super().__init__("impasto.bench.worker", python, FromWorker)

    def ask(self, message: ToWorker, reply_type: type[Reply]) -> Reply:
        self.channel.send(message)
        try:
            reply = self.channel.receive()
        except EOFError:
            raise ImpastoError(self.describe_ending()) from None
        if isinstance(reply, Fatal):
            failure = reply.failure
            if failure.is_request_error:
                raise RequestError(failure.message, failure.field)
            raise ImpastoError(failure.message)
        assert isinstance(reply, reply_type)
        return reply


class Comparison:
    """Measures contenders on the same prompts and seeds. The baseline is the first one that does not fail."""

    def __init__(
        self,
        contenders: Sequence[Contender],
        request: Request,
        options: ComparisonOptions,
        python: str | None,
        say: Callable[[str], None],
    ) -> None:
        """`say` is given a line of progress after each step."""
        self._options, self._python, self._say = options, python, say
        self._measurements = [Measurement(contender) for contender in contenders]
        prompts, outputs = request.prompts, request.num_outputs_per_prompt or 1
        self._changes = [
            {"prompt": prompts[number % len(prompts)], "seed": (request.seed or 0) + number * outputs}
            for number in range(options.rounds or max(DEFAULT_ROUNDS, len(prompts)))
        ]

    def run(self) -> Generator[list[Measurement], None, None]:
        """Yield the finished measurements, each time that there are more."""
        self._admit()
        everyone, finished = self._measurements, []
        with tempfile.TemporaryDirectory(prefix="impasto-bench-") as folder:
            self._folder = Path(folder)
            for group in [everyone] if self._options.interleave else [[each] for each in everyone]:
                self._measure([each for each in group if not each.error])
                finished += group
                for each in group:
                    self._score(each, baseline_of(finished))
                yield finished

    def _admit(self) -> None:
        """Check every contender's options before any is loaded, and choose its offload while the device is empty."""
        errors = []
        with _Worker(self._python) as worker:
            for each in self._measurements:
                contender = each.contender
                try:
                    each.offload = worker.ask(Admit(contender.name, json.dumps(contender.options)), Admitted).offload
                except ImpastoError as error:
                    # The speed mode is this command's own choice, and stock's limits are no fault of the user's.
                    if isinstance(error, RequestError) and error.field != "performance_mode" and not contender.is_stock:
                        raise
                    errors.append(error)
                    each.error = str(error)
        if len(errors) == len(self._measurements):
            raise errors[0]

    def _measure(self, group: list[Measurement]) -> None:
        with ExitStack() as stack:
            workers = []
            for each in group:
                workers.append(stack.enter_context(_Worker(self._python)))
                with self._recording_failure(each, workers[-1]):
                    self._load(each, workers[-1])
            for number, changes in enumerate(self._changes):
                for each, worker in zip(group, workers, strict=True):
                    if each.error:
                        continue
                    with self._recording_failure(each, worker):
                        each.rounds.append(worker.ask(Run(changes, os.fsencode(self._file(each, number))), Round))
                        each.warmup += each.rounds[-1].discarded_seconds
                        seconds = each.rounds[-1].seconds["whole"]
                        self._say(f"{each.contender.name}: round {number + 1} took {seconds:.3f} s")

    def _load(self, each: Measurement, worker: _Worker) -> None:
        contender = each.contender
        self._say(f"{contender.name}: loading and warming up")
        loaded = worker.ask(Load(contender.name, json.dumps(contender.options), each.offload), Loaded)
        count = self._options.warmup_requests or len({changes["prompt"] for changes in self._changes})
        rounds = [worker.ask(Run(changes, None), Round) for changes in islice(cycle(self._changes), count)]
        each.load = loaded.load
        each.warmup = loaded.warmup + sum(one.discarded_seconds + one.seconds["whole"] for one in rounds)

    @contextmanager
    def _recording_failure(self, each: Measurement, worker: _Worker) -> Iterator[None]:
        try:
            yield
        except ImpastoError as error:
            each.error = str(error)
            worker.close()
            self._say(f"{each.contender.name}: failed")

    def _score(self, each: Measurement, baseline: Measurement | None) -> None:
        """Compare a contender's outputs with the baseline's, and delete them, as videos would fill the disk."""
        if each is baseline:
            return
        files = [self._file(each, number) for number in range(len(each.rounds))]
        if baseline and not each.error:
            try:
                each.psnrs = [db for i, file in enumerate(files) for db in _psnrs(file, self._file(baseline, i))]
            except ValueError as error:
                each.warnings.append(str(error))
        for file in files:
            file.unlink()

    def _file(self, each: Measurement, number: int) -> Path:
        return self._folder / f"{each.contender.name}-{number}.npz"


def baseline_of(measurements: Sequence[Measurement]) -> Measurement | None:
    return next((each for each in measurements if not each.error), None)


def _psnrs(file: Path, reference_file: Path) -> list[float]:
    """Return the PSNR of each output of a round, by its worst track."""
    scores = defaultdict(list)
    with np.load(file) as outputs, np.load(reference_file) as references:
        for name in references:
            ours, theirs = outputs.get(name), references[name]
            if ours is None or ours.shape != theirs.shape:
                raise ValueError("its outputs differ in shape from the baseline's, so there is no PSNR")
            scores[name.partition(".")[0]].append(psnr(ours, theirs))
    return [float(np.min(tracks)) for tracks in scores.values()]
