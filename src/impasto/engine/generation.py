"""The work of a generation job: a run for each output, side by side, gathered into a result."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from impasto.accelerators.forecast.forecast import Forecast
from impasto.engine.job import Job, Parts, Preview, Progress, Work
from impasto.engine.metrics import RunMetrics, totals
from impasto.engine.pipeline.preview import PreviewLatents
from impasto.engine.pipeline.record_replay import Recording
from impasto.engine.pipeline.run import Run
from impasto.engine.shortcuts import forecast_for
from impasto.errors import GenerationError
from impasto.models.devices import memory_mb
from impasto.models.model import Model
from impasto.models.outputs import Media
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import Request
from impasto.result import Result


@dataclass(frozen=True)
class _Output:
    media: Media
    request: Request
    delivered: dict[str, Any]
    meter: RunMetrics
    warnings: list[str]


class Generation:
    def __init__(
        self, call: ResolvedRequest, previews: int, model: Model, job: Job[Result], tapes: Sequence[Recording] = ()
    ) -> None:
        """In a model that is split among processes, each output has a tape."""
        self._tapes = tapes
        self._model = model
        self._call = call
        self._previews = previews
        self._job = job
        self._requests = call.request.outputs()
        self._running: dict[int, tuple[int, int | None]] = {}  # steps finished and expected
        self._warnings = list(call.warnings)
        self._finished = 0
        self._steps = 0
        self._start: tuple[float, dict[str, float]] | None = None

    def parts(self) -> Parts[Result]:
        works = [functools.partial(self._make, number) for number in range(len(self._requests))]
        return Parts(works, self._gather, repeatable=not self._tapes)

    def _make(self, number: int) -> Work[_Output]:
        model, request = self._model, self._requests[number]
        self._start = self._start or (time.perf_counter(), memory_mb(model.device))
        forecast, meter = forecast_for(request), RunMetrics(model.device)
        run = Run(model, self._call, request, forecast, meter, tape=self._tapes[number] if self._tapes else None)
        run.seam.previews = self._previews
        media = yield from run.work(functools.partial(self._report, number), functools.partial(self._show, number))
        self._running.pop(number, None)
        self._finished, self._steps = self._finished + 1, run.seam.steps
        if self._finished < len(self._requests):
            self._tell_progress()
        delivered = _delivered(media, self._call, model)
        warnings = _adjustments(request, delivered, media) + media.warnings
        warnings += _forecast_warnings(forecast, run.seam.steps) + (run.seam.blocks.warnings if run.seam.blocks else [])
        # The request as asked is the one sure to make this output again; only its gaps are filled.
        return _Output(media, request.but(**delivered | request.given()), delivered, meter, warnings)

    def _report(self, number: int, step: int, steps: int | None) -> None:
        self._running[number] = step, steps
        self._tell_progress()

    def _tell_progress(self) -> None:
        first, *others = [*self._running.values()] or [(0, None)]
        beside = sum(min(1.0, step / steps) for step, steps in others if steps)
        self._job._tell(Progress(self._finished, len(self._requests), *first, beside))

    def _show(self, number: int, index: int, glimpse: PreviewLatents) -> Work[None]:
        model = self._model
        try:
            media = yield from Run(
                model, self._call, self._requests[number], None, RunMetrics(model.device), glimpse
            ).work()
        except GenerationError as error:
            self._warnings.append(f"previews: one was left out, as {error}")
            return
        if pictures := media.images or [Image.fromarray(clip[len(clip) // 2]) for clip in media.frames]:
            self._job._tell(Preview(number, index, pictures[0]))

    def _gather(self, outputs: list[_Output]) -> Result:
        assert self._start is not None
        job, media, (started, memory) = self._job, [output.media for output in outputs], self._start
        job.warnings = list(dict.fromkeys([*self._warnings, *(w for output in outputs for w in output.warnings)]))
        job._tell(Progress(len(outputs), len(outputs), self._steps, self._steps))
        resolved = self._call.request.but(**outputs[-1].delivered)
        metrics = {"request_id": job.id, "total_duration_ms": (time.perf_counter() - started) * 1000}
        metrics["memory_snapshots"] = {"before_forward": memory, "after_forward": memory_mb(self._model.device)}
        return Result(
            images=[image for made in media for image in made.images],
            frames=[clip for made in media for clip in made.frames],
            audio=[sound for made in media for sound in made.audio],
            latents=[latent for made in media for latent in made.latents],
            audio_latents=[latent for made in media for latent in made.audio_latents],
            fps=resolved.fps if media[-1].frames else None,
            sample_rate=media[-1].sample_rate,
            request=resolved,
            requests=[output.request for output in outputs for _ in range(len(output.media))],
            model=self._model.record,
            metrics=metrics | totals([output.meter for output in outputs], self._model.checkpoint.options.ranks),
            warnings=job.warnings,
            defaults=dict(self._call.sources),
        )


def _delivered(media: Media, call: ResolvedRequest, model: Model) -> dict[str, Any]:
    """The size of what came out, in those fields that this pipeline takes."""
    found: dict[str, Any] = {}
    if media.images:
        found["width"], found["height"] = media.images[0].size
    elif media.frames:
        found["num_frames"], found["height"], found["width"] = media.frames[0].shape[:3]
    elif media.sample_rate:
        found["audio_length"] = media.audio[0].shape[-1] / media.sample_rate
    found = {field: value for field, value in found.items() if call.signature.parameter(field)}
    if media.frames and call.request.fps is None:
        found["fps"] = model.checkpoint.family.fps
    return found


def _adjustments(request: Request, delivered: dict[str, Any], media: Media) -> list[str]:
    slack = {"audio_length": 1.5 / (media.sample_rate or 1)}
    return [
        f"{field}: {asked:g} was asked for, and the model adjusted it to {value:g}"
        for field, value in delivered.items()
        if (asked := getattr(request, field)) is not None and abs(asked - value) > slack.get(field, 0)
    ]


def _forecast_warnings(forecast: Forecast | None, steps: int) -> list[str]:
    if forecast is None:
        return []
    if not forecast.loops:
        return ["speedup: this pipeline passes no denoiser output to a scheduler's step, so it ran in full"]
    computed = len(forecast.computed)
    if not forecast.warnings and computed * forecast.speedup > steps + 1e-6:
        return [
            f"speedup: {computed} of this pipeline's {steps} steps had to be computed, a cut of {steps / computed:.3g}x"
        ]
    return forecast.warnings
