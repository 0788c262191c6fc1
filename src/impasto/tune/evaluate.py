"""Makes the full runs of a tuning, and fits and scores candidate plans against them."""

import functools
import math
import os
import statistics
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.accelerators.forecast.forecast import MIN_COMPUTED, Bend, spread
from impasto.accelerators.forecast.plan import Plan, Score
from impasto.engine.engine import Engine
from impasto.engine.job import Job, T
from impasto.errors import GenerationError, OutputError, RequestError
from impasto.models.outputs import NotFiniteError
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import Request
from impasto.result import Result
from impasto.tune.fit import Fit, Trajectory, fit, record
from impasto.utils.files import reason
from impasto.utils.psnr import psnr as array_psnr

Item = TypeVar("Item")
Reporter = Callable[[str, float], None]  # called with what is being done, and the share of it that is finished

# Runs that are fitted together all hold their latents, history and scheduler state on the device.
_FIT_BYTES = 2**30
_LATENTS_PER_RUN = 20
_MIN_FIT_RUNS, _MAX_FIT_RUNS = 2, 64
_MAX_CONCURRENT = 16
_TIMED = 3  # runs that have the device to themselves; the rest share batches
_SHOWN = 6  # outputs in the report
_THUMBNAIL = (256, 256)
IDENTICAL_DB = 100.0
Tracks = dict[str, NDArray[np.uint8 | np.float32]]


@dataclass(frozen=True)
class Candidate:
    """One way to cut the work, with its measured speed and fidelity."""

    method: str
    score: Score
    plan: Plan | None  # none for a baseline
    psnrs: list[float]
    thumbnails: list[Image.Image] = field(repr=False)


def train_test_split(request: Request) -> tuple[list[Request], list[Request]]:
    """Return the outputs to fit on, and the outputs to score on. No prompt and no seed is in both."""
    prompts = list(dict.fromkeys(request.prompts))
    if prompts == [None]:
        outputs = request.outputs()
        if len(outputs) < 2:
            raise RequestError("must be 2 or more, to fit on some seeds and score on others", "num_outputs_per_prompt")
        return outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]
    if len(prompts) < 2:
        raise RequestError("tuning needs 2 different prompts or more, to fit on some and score on others", "prompt")
    outputs = request.but(prompt=prompts).outputs()
    each = len(outputs) // len(prompts)
    fitted = len(prompts) // 2 * each
    # Every prompt's first seed comes before any second, in case only some are used.
    return [output for k in range(each) for output in outputs[k:fitted:each]], outputs[fitted:]


class Evaluator:
    """Fits and scores candidates for one request. Creating it makes the first full run."""

    def __init__(self, engine: Engine, resolved: ResolvedRequest, report: Reporter) -> None:
        self._resolved = resolved
        self._engine = engine
        self._references = References()
        self._report = report
        self._to_fit, self.held_out = train_test_split(resolved.request)
        self._max_concurrent = 1  # how many runs' latents fit on the device together
        self.trajectories = self._record(self._to_fit[:1])
        self._max_concurrent = max(1, _FIT_BYTES // (4 * _LATENTS_PER_RUN * self.trajectories[0].latent_values))
        self.steps = self.trajectories[0].steps
        self.thumbnails: list[Image.Image] = []
        self._delivered = resolved.request
        self._full_work = self._full_ms = 0.0
        self._always_run: float | None = None  # the share of blocks that a cached call still computes

    def run_references(self) -> None:
        count = min(max(_MIN_FIT_RUNS, self._max_concurrent), _MAX_FIT_RUNS)
        self.trajectories += self._record(self._to_fit[1:count])
        requests = [replace(self._resolved, request=request) for request in self.held_out]
        for number, result in enumerate(self._generate("Full runs to score against", requests)):
            self._full_work += _work(result)
            self._full_ms += result.metrics["total_duration_ms"] if number < _TIMED else 0
            self._delivered = result.request
            found = tracks(result)
            self.thumbnails += _thumbnail(number, found)
            self._references.append(found)

    def fit(self, count: int, bend: Bend, branches: bool = True) -> Fit:
        work = functools.partial(fit, self._resolved, self.trajectories, self.steps / count, bend, branches)
        label = f"Fitting {count} of {self.steps} steps"
        fits: list[Fit] = list(self._run(label, self._engine.submit_work, [work], alone=1))
        return fits[0]

    def score_plan(self, fitted: Fit, weighted: bool) -> Candidate | None:
        plan = self._plan(computed=fitted.computed, weights=fitted.weights if weighted else [])
        label = f"Scoring {len(plan.computed)} of {self.steps} steps"
        return self._score("fitted" if weighted else "unfitted", label, self._resolved.arguments, plan)

    def score_block_cache(self, cut: float, order: int) -> Candidate | None:
        """Score TaylorSeer on evenly spread steps: as many as `cut` allows, as every call runs its first block."""
        settings: dict[str, object] = {"Fn_compute_blocks": 1, "enable_taylorseer": True, "taylorseer_order": order}
        settings |= {"steps_computation_policy": "static"}
        try:
            if self._always_run is None:  # measured, since a model may have several stacks
                once = {"steps_computation_mask": [1] + [0] * self.steps}
                probe = self.held_out[0].but(speedup=None, cache_config=settings | once)
                (result,) = self._generate("Trying the block cache", [replace(self._resolved, request=probe)])
                metrics = result.metrics
                cached = len(metrics["steps_skipped"][0]) / self.steps
                saved = 1 - metrics["blocks_computed"] / metrics["blocks_total"] if cached else 0
                self._always_run = 1 - saved / cached if cached else 1
        except (RequestError, GenerationError):
            self._always_run = 1
        share = self._always_run
        count = math.floor(self.steps * (1 / cut - share) / (1 - share) + 1e-6) if share < 1 else 0
        if count < MIN_COMPUTED:
            return None
        computed = spread(count, self.steps)
        mask = [int(step in computed) for step in range(self.steps)]
        plan = self._plan(computed=computed, cache_config=settings | {"steps_computation_mask": mask})
        return self._score("block cache", "Scoring the block cache", self._resolved.arguments, plan)

    def score_fewer_steps(self, cut: float) -> Candidate | None:
        """Score the baseline of simply running fewer steps, if the pipeline takes a step count."""
        steps = self._resolved.request.num_inference_steps
        if steps is None or {"sigmas", "timesteps"} & set(self._resolved.arguments):
            return None
        fewer = max(1, round(steps / cut))
        arguments = self._resolved.arguments | {"num_inference_steps": fewer}
        try:
            return self._score("fewer steps", f"Scoring simply {fewer} steps", arguments, None)
        except RequestError:
            return None

    def _plan(self, **fields: object) -> Plan:
        target = self._engine.processor.target(self._resolved, self._delivered)
        return Plan(fitted_for=target, steps=self.steps, first_loop=self.trajectories[0].first_loop, **fields)

    def _score(self, method: str, label: str, arguments: dict[str, object], plan: Plan | None) -> Candidate | None:
        psnrs, thumbnails, work, duration = [], [], 0, 0.0
        resolved = replace(self._resolved, arguments=arguments)
        requests = [replace(resolved, request=each.but(cache_plan=plan)) for each in self.held_out]
        try:
            for number, result in enumerate(self._generate(label, requests)):
                found = tracks(result)
                psnrs.append(psnr(found, self._references[number]))
                thumbnails += _thumbnail(number, found)
                work += _work(result)
                duration += result.metrics["total_duration_ms"] if number < _TIMED else 0
        except GenerationError as error:
            if plan and not isinstance(error.__cause__, NotFiniteError):
                raise
            return None  # it diverged, or the scheduler cannot take so few steps
        score = Score(
            samples=len(psnrs),
            cut=self._full_work / work,
            speed=self._full_ms / duration,
            mean_psnr=statistics.fmean(psnrs),
            worst_psnr=min(psnrs),
        )
        return Candidate(method, score, plan and plan.model_copy(update={"score": score}), psnrs, thumbnails)

    def _record(self, requests: Sequence[Request]) -> list[Trajectory]:
        works = [functools.partial(record, self._resolved, request) for request in requests]
        return list(self._run("Full runs to fit on", self._engine.submit_work, works, alone=0))

    def _generate(self, label: str, requests: Sequence[ResolvedRequest]) -> Iterator[Result]:
        return self._run(label, self._engine.submit_call, requests, alone=_TIMED)

    def _run(self, label: str, submit: Callable[[Item], Job[T]], items: Sequence[Item], alone: int) -> Iterator[T]:
        """Submit the items, and yield results in order. The first `alone` run one at a time, the rest in groups."""
        start = 0
        while start < len(items):
            size = 1 if start < alone else min(self._max_concurrent, _MAX_CONCURRENT)
            with ExitStack() as stack:
                jobs = []
                for item in items[start : start + size]:
                    jobs.append(submit(item))
                    stack.callback(jobs[-1].cancel)
                for job in jobs:
                    while True:
                        done = job.wait(0.2)
                        shares = [1 if each.done() else each.progress.fraction for each in jobs]
                        self._report(label, (start + sum(shares)) / len(items))
                        if done:
                            break
                    yield job.result()
            start += size


def _work(result: Result) -> int:
    """Return the denoiser work of a run: its blocks, or its calls if the model has no stack of blocks."""
    return int(result.metrics["blocks_computed"] or result.metrics["denoiser_calls_computed"])


def _thumbnail(number: int, found: Tracks) -> list[Image.Image]:
    if number >= _SHOWN or "pixels" not in found:
        return []
    image = Image.fromarray(np.array(found["pixels"][len(found["pixels"]) // 2]))
    image.thumbnail(_THUMBNAIL)
    return [image]


def tracks(result: Result) -> Tracks:
    """Return the first output's pixels (time x height x width x channels) and audio samples, whichever it has."""
    found: Tracks = {}
    if result.images or result.frames:
        found["pixels"] = result.frames[0] if result.frames else np.asarray(result.images[0].convert("RGB"))[None]
    if result.audio:
        found["samples"] = result.audio[0]
    return found


def psnr(output: Tracks, reference: Tracks) -> float:
    """Return the worse track's PSNR in dB."""
    return min(IDENTICAL_DB, *(array_psnr(output[name], expected) for name, expected in reference.items()))


class References:
    """The outputs of the full runs, on disk as each may be a long video. The file is unlinked, so it cannot leak."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: list[dict[str, int]] = []

    def append(self, tracks: Tracks) -> None:
        starts = {}
        try:
            for name, values in tracks.items():
                starts[name] = self._file.seek(0, os.SEEK_END)
                np.save(self._file, values)
        except OSError as error:
            remedy = "free some space, or set TMPDIR to another place"
            raise OutputError(
                f"cannot keep a full run in {tempfile.gettempdir()} ({reason(error)}); {remedy}"
            ) from error
        self._starts.append(starts)

    def __getitem__(self, number: int) -> Tracks:
        tracks = {}
        for name, start in self._starts[number].items():
            self._file.seek(start)
            tracks[name] = np.load(self._file)
        return tracks
