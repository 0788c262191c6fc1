"""The work of a generation job: a run for each output, gathered into a result."""

import functools
from typing import Any

from impasto.cache.forecast import Forecast
from impasto.engine.job import Job, Progress, Work
from impasto.engine.meter import Meter
from impasto.engine.run import Run
from impasto.engine.shortcuts import forecast_for
from impasto.models.model import Model
from impasto.models.outputs import Media
from impasto.models.resolve import Call
from impasto.request import Request
from impasto.result import Result


def generate(model: Model, call: Call, job: Job[Result]) -> Work[Result]:
    meter, everything = Meter(model.device), Media()
    outputs = call.request.outputs()
    requests: list[Request] = []
    delivered: dict[str, Any] = {}
    warnings = list(call.warnings)
    for number, request in enumerate(outputs):
        forecast = forecast_for(request)
        run = Run(model, call, request, forecast, meter)
        media = yield from run.work(functools.partial(_report, job, number, len(outputs)))
        everything.images += media.images
        everything.frames += media.frames
        everything.audio += media.audio
        everything.latents += media.latents
        everything.audio_latents += media.audio_latents
        everything.sample_rate = media.sample_rate
        delivered = _delivered(media, call, model)
        # The request as asked is the one sure to make this output again; only its gaps are filled.
        requests += [request.but(**delivered | request.given())] * len(media)
        warnings += _adjustments(request, delivered, media) + media.warnings
        warnings += _forecast_warnings(forecast, run.seam.steps)
        warnings += run.seam.blocks.warnings if run.seam.blocks else []

    job.warnings = list(dict.fromkeys(warnings))
    job.progress = Progress(len(outputs), len(outputs), run.seam.steps, run.seam.steps)
    resolved = call.request.but(**delivered)
    return Result(
        images=everything.images,
        frames=everything.frames,
        audio=everything.audio,
        latents=everything.latents,
        audio_latents=everything.audio_latents,
        fps=resolved.fps if everything.frames else None,
        sample_rate=everything.sample_rate,
        request=resolved,
        requests=requests,
        model=model.record,
        metrics={"request_id": job.id} | meter.metrics(),
        warnings=job.warnings,
    )


def _report(job: Job[Result], output: int, outputs: int, step: int, steps: int | None) -> None:
    job.progress = Progress(output, outputs, step, steps)


def _delivered(media: Media, call: Call, model: Model) -> dict[str, Any]:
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
