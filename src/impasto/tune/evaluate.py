"""Makes the runs of a tuning: full runs, fits and scored runs. Each is kept on the disk, and made only once."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import safetensors.numpy
from pydantic import TypeAdapter

from impasto.accelerators.forecast.plan import Plan
from impasto.engine.engine import Engine
from impasto.engine.job import Job, T
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import SIZE_FIELDS
from impasto.result import Result
from impasto.tune.engines import Engines
from impasto.tune.fit import Fit, fit
from impasto.tune.int8 import sensitive_layers
from impasto.tune.metrics import PSNR, Metric
from impasto.tune.samples import Sample
from impasto.tune.store import Store
from impasto.tune.tracks import Tracks, tracks_of
from impasto.tune.trajectory import Trajectory, record
from impasto.utils.schema import Schema

Progress = Callable[[str, float], None]  # called with what is being done, and the share of it that is finished

_MAX_CONCURRENT = 16
_BATCH_SECONDS = 0.5  # longer calls gain little from a batch, and each run in flight holds device memory
_LAYER_SETS = TypeAdapter(list[list[str]])


class Measurement(Schema):
    """What one run took, and its fidelity unless it is a full run."""

    encode: float  # seconds
    denoise: float
    decode: float
    work: int  # the denoiser's blocks, or its calls if it has no stack of blocks
    calls: int
    steps: int
    tokens: int  # of an average call
    warnings: list[str]
    size: dict[str, Any]  # in request fields
    fps: float | None
    sample_rate: int | None
    score: float = 0.0
    psnr: float = 0.0

    @property
    def seconds(self) -> float:
        return self.encode + self.denoise + self.decode

    @classmethod
    def of(cls, result: Result) -> "Measurement":
        metrics, rank = result.metrics, result.metrics["ranks"][0]
        return cls(
            **{stage: milliseconds / 1000 for stage, milliseconds in metrics["stages"].items()},
            work=max(1, metrics["blocks_computed"] or metrics["denoiser_calls_computed"]),
            calls=metrics["denoiser_calls_computed"],
            steps=len(metrics["steps"]),
            tokens=rank["tokens"] // max(1, rank["denoiser_calls"]),
            warnings=result.warnings,
            size={field: getattr(result.request, field) for field in SIZE_FIELDS},
            fps=result.fps,
            sample_rate=result.sample_rate,
        )


class Evaluator:
    """Runs samples under plans. Where a plan is None, that is the full run."""

    def __init__(self, engines: Engines, store: Store, metric: Metric, progress: Progress) -> None:
        self.processor = engines.processor
        self.metric = metric
        self._engines, self._store, self._progress = engines, store, progress
        self._concurrent = 1

    def is_stored(self, sample: Sample) -> bool:
        """Return whether the sample's full run is on the disk."""
        return self._store.has("output", sample.key, None) or self._store.has("trajectory", sample.key)

    def full_runs(self, label: str, samples: Sequence[Sample]) -> list[Measurement]:
        runs = self.score(label, None, samples, keep=True)
        call_seconds = max(run.denoise / max(1, run.calls) for run in runs)
        most = min(_MAX_CONCURRENT, self.processor.checkpoint.options.batching_max_size)
        self._concurrent = max(1, min(most, int(_BATCH_SECONDS / max(call_seconds, 1e-6))))
        return runs

    def score(
        self, label: str, plan: Plan | None, samples: Sequence[Sample], against: Plan | None = None, keep: bool = False
    ) -> list[Measurement]:
        """Score runs under `plan` against those under another. Their outputs are stored only with `keep`."""
        name = _name(plan)
        judged = (self.metric.name, self.metric.model, _name(against)) if plan else None
        keys = {sample.key: ("run", sample.key, sample.is_timed, name, judged) for sample in samples}
        found = {
            sample.key: Measurement.model_validate_json(data)
            for sample in samples
            if (data := self._store.read(*keys[sample.key]))
            and (not keep or self._store.has("output", sample.key, name))
        }
        missing = [sample for sample in samples if sample.key not in found]
        for sample, result in zip(missing, self._generate(label, plan, missing), strict=True):
            run, tracks = Measurement.of(result), tracks_of(result)
            if keep:
                self._store.write(safetensors.numpy.save(tracks), "output", sample.key, name)
            if plan:
                reference = self.output(against, sample)
                score = self.metric.score(tracks, reference)
                psnr = score if isinstance(self.metric, PSNR) else PSNR().score(tracks, reference)
                run = run.model_copy(update={"score": score, "psnr": psnr})
            self._store.write(run.model_dump_json().encode(), *keys[sample.key])
            found[sample.key] = run
        return [found[sample.key] for sample in samples]

    def scoring_seconds(self, sample: Sample) -> float:
        """Time the metric, which can take longer on the CPU than a run does on a GPU."""
        tracks = self.output(None, sample)
        changed: Tracks = {name: track + 1 for name, track in tracks.items()}  # equal frames would be skipped
        started = time.perf_counter()
        self.metric.score(changed, tracks)
        return time.perf_counter() - started

    def output(self, plan: Plan | None, sample: Sample) -> Tracks:
        key = "output", sample.key, _name(plan)
        if (data := self._store.read(*key)) is None:
            (result,) = self._generate("Generating an output to compare", plan, [sample])
            self._store.write(data := safetensors.numpy.save(tracks_of(result)), *key)
        return safetensors.numpy.load(data)

    def trajectories(self, samples: Sequence[Sample]) -> list[Trajectory]:
        def submit(engine: Engine, sample: Sample) -> Job[Trajectory]:
            return engine.submit_work(functools.partial(record, sample.resolved, engine.processor.accelerators))

        found = {sample.key: self._store.read("trajectory", sample.key) for sample in samples}
        missing = [sample for sample in samples if not found[sample.key]]
        for sample, made in zip(missing, self._run("Full runs to fit on", None, submit, missing), strict=True):
            self._store.write(data := made.to_bytes(), "trajectory", sample.key)
            found[sample.key] = data
        return [Trajectory.from_bytes(data) for data in found.values() if data]

    def fit(self, label: str, template: Plan, samples: Sequence[Sample], trajectories: Sequence[Trajectory]) -> Fit:
        key = "fit", [sample.key for sample in samples], template.model_dump_json()
        if data := self._store.read(*key):
            return Fit.model_validate_json(data)
        runs = [(self._under(template, sample), each) for sample, each in zip(samples, trajectories, strict=True)]
        engine = self._engines.get()
        job: Job[Fit] = engine.submit_work(functools.partial(fit, runs, engine.processor.accelerators))
        fitted = self._finish(label, job)
        self._store.write(fitted.model_dump_json().encode(), *key)
        return fitted

    def sensitive_layers(self, sample: Sample) -> list[list[str]]:
        """Return sets of layers to leave out of int8."""
        if data := self._store.read("layers", sample.key):
            return _LAYER_SETS.validate_json(data)
        engine = self._engines.get()
        job: Job[list[list[str]]] = engine.submit_work(functools.partial(sensitive_layers, sample.resolved))
        found = self._finish("Finding the layers that int8 harms most", job)
        self._store.write(_LAYER_SETS.dump_json(found), "layers", sample.key)
        return found

    def _under(self, plan: Plan | None, sample: Sample) -> ResolvedRequest:
        return self.processor.with_plan(sample.resolved, plan) if plan else sample.resolved

    def _generate(self, label: str, plan: Plan | None, samples: Sequence[Sample]) -> Iterator[Result]:
        def submit(engine: Engine, sample: Sample) -> Job[Result]:
            if sample.is_timed and engine.processor.checkpoint.options.compiling_option:
                # A new shape compiles in the background, and runs slowly until then.
                self._finish(label, job := engine.submit_call(self._under(plan, sample)))
                if not engine.stats()["compiling"]:
                    return job
                while engine.stats()["compiling"]:
                    self._progress("Compiling", 0)
                    time.sleep(0.2)
            return engine.submit_call(self._under(plan, sample))

        return self._run(label, plan, submit, samples)

    def _run(
        self, label: str, plan: Plan | None, submit: Callable[[Engine, Sample], Job[T]], samples: Sequence[Sample]
    ) -> Iterator[T]:
        """Yield the samples' results in order. Timed ones run alone, and the rest in groups."""
        start = 0
        while start < len(samples):
            group = samples[start : start + (1 if samples[start].is_timed else self._concurrent)]
            engine = self._engines.get(plan)
            with ExitStack() as stack:
                jobs = []
                for sample in group:
                    jobs.append(submit(engine, sample))
                    stack.callback(jobs[-1].cancel)
                self._wait(label, jobs, start, len(samples))
            for job in jobs:
                job.warnings = []  # the result has them, and a trial's are not for the user
                yield job.result()
            start += len(group)

    def _finish(self, label: str, job: Job[T]) -> T:
        try:
            self._wait(label, [job], 0, 1)
            job.warnings = []
            return job.result()
        finally:
            job.cancel()

    def _wait(self, label: str, jobs: Sequence[Job[T]], finished: int, total: int) -> None:
        for job in jobs:
            is_done = False
            while not is_done:
                is_done = job.wait(0.2)
                shares = [1 if each.done() else each.progress.fraction for each in jobs]
                self._progress(label, (finished + sum(shares)) / total)


def _name(plan: Plan | None) -> str | None:
    """Return what decides a plan's output, as text."""
    return plan.model_dump_json(exclude={"fitted_for", "speedup", "score", "fallback"}) if plan else None
