"""The work of a generation job: one run for each output, whose media are gathered into a Result."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from impasto.accelerators.base import Accelerator
from impasto.accelerators.registry import AcceleratorRegistry
from impasto.engine.job import Preview, Progress
from impasto.engine.job_state import JobState, ParallelWork, Work
from impasto.engine.metrics import RunMetrics, restored_totals, totals
from impasto.engine.pipeline.preview import PreviewLatents
from impasto.engine.pipeline.record_replay import Recording
from impasto.engine.pipeline.run import Run
from impasto.engine.resume.call_log import CallLog
from impasto.engine.resume.job_log import JobLog
from impasto.errors import GenerationError, ImpastoError, RequestError
from impasto.models.devices import memory_mb
from impasto.models.model import Model
from impasto.models.outputs import Media
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.sampling.sizes import FROM_INPUT
from impasto.models.transforms.compile import compiles_whole
from impasto.request import Request
from impasto.result import Result


@dataclass(frozen=True)
class _Output:
    media: Media
    request: Request  # the one that makes this output again
    actual_size: dict[str, float]
    metrics: RunMetrics
    warnings: list[str]
    resumed_from_step: int | None


@dataclass
class Generation:
    """Makes the outputs of one request, and reports their progress and previews."""

    model: Model
    accelerators: AcceleratorRegistry
    resolved: ResolvedRequest
    previews: int
    recordings: Sequence[Recording]  # one for each output, if the model is split among processes
    log: JobLog | None = None  # if the job keeps checkpoints

    def work(self, job: JobState[Result]) -> ParallelWork[Result]:
        self._job = job
        self._requests = self.resolved.request.outputs()
        self._running: dict[int, tuple[int, int | None]] = {}  # by output: its finished and its expected steps
        self._warnings = list(self.resolved.warnings)
        self._finished = self._steps = 0
        self._previews_one_frame = self.resolved.signature.kind in ("video", "video with sound")
        self._start: tuple[float, dict[str, float]] | None = None  # the time, and the memory in use
        tasks = [functools.partial(self._generate, number) for number in range(len(self._requests))]
        return ParallelWork(tasks, self._gather, can_restart=not self.recordings)

    def _generate(self, number: int) -> Work[_Output]:
        model, request = self.model, self._requests[number]
        self._start = self._start or (time.perf_counter(), memory_mb(model.device))
        run, media = yield from self._run(number)
        self._running.pop(number, None)
        self._finished, self._steps = self._finished + 1, run.steps.finished_steps
        if self._finished < len(self._requests):
            self._report_progress()
        size = _actual_size(media, self.resolved, model)
        warnings = _size_warnings(self.resolved, size, media) + media.warnings
        if log := run.steps.log:
            log.note_resumed(run.steps.finished_steps)
            warnings += log.warnings
        # Only the request as it was given is sure to make this output again, so the actual size fills only its gaps.
        again = request.but(**size | request.given())
        return _Output(media, again, size, run.metrics, warnings, log.resumed_from_step if log else None)

    def _run(self, number: int) -> Work[tuple[Run, Media]]:
        """Run the pipeline for one output, and once more from its start if its checkpoints turn out not to fit."""
        model, request, refusal = self.model, self._requests[number], None
        recording = self.recordings[number] if self.recordings else None
        callbacks = functools.partial(self._on_step, number), functools.partial(self._preview, number)
        while True:
            accelerators = accelerators_for(model, self.accelerators, request, self.resolved.runs_fewer_steps)
            run = Run(model, self.resolved, request, accelerators, previews=self.previews, recording=recording)
            log = run.steps.log = CallLog(self.log, number, model, refusal) if self.log else None
            try:
                return run, (yield from run.work(*callbacks))
            except ImpastoError as error:
                if not (log and (refusal := log.reason_to_start_over(error))):
                    raise

    def _on_step(self, number: int, step: int, steps: int | None) -> None:
        self._running[number] = step, steps
        self._report_progress()

    def _report_progress(self) -> None:
        first, *others = [*self._running.values()] or [(0, None)]
        beside = sum(min(1.0, step / steps) for step, steps in others if steps)
        self._job.report(Progress(self._finished, len(self._requests), *first, beside))

    def _preview(self, number: int, index: int, latents: PreviewLatents) -> Work[None]:
        try:
            media = yield from self._decode_preview(self._requests[number], latents)
        except GenerationError as error:
            self._warnings.append(f"previews: one was left out, as {error}")
            return
        if images := media.images or [Image.fromarray(clip[len(clip) // 2]) for clip in media.frames]:
            self._job.report(Preview(number, index, images[0]))

    def _decode_preview(self, request: Request, latents: PreviewLatents) -> Work[Media]:
        run = functools.partial(Run, self.model, self.resolved, request, decode_only=latents)
        if self._previews_one_frame:
            try:
                return (yield from run(one_frame=True).work())
            except GenerationError:  # a pipeline that trims or continues the decoded video needs all of it
                self._previews_one_frame = False
        return (yield from run().work())

    def _gather(self, outputs: list[_Output]) -> Result:
        assert self._start is not None
        job, media, (started, memory) = self._job.handle, [output.media for output in outputs], self._start
        job.warnings = list(dict.fromkeys([*self._warnings, *(w for output in outputs for w in output.warnings)]))
        self._job.report(Progress(len(outputs), len(outputs), self._steps, self._steps))
        resolved = self.resolved.request.but(**outputs[-1].actual_size)
        metrics = {"request_id": job.id, "total_duration_ms": (time.perf_counter() - started) * 1000}
        metrics["memory_snapshots"] = {"before_forward": memory, "after_forward": memory_mb(self.model.device)}
        if resumed := [output.resumed_from_step for output in outputs if output.resumed_from_step is not None]:
            metrics |= restored_totals([output.metrics for output in outputs]) | {"resumed_from_step": max(resumed)}
        record = {key: v for key, v in self.model.record.items() if key != "tiny_decoder" or resolved.use_tiny_decoder}
        return Result(
            images=[image for made in media for image in made.images],
            frames=[clip for made in media for clip in made.frames],
            audio=[clip for made in media for clip in made.audio],
            latents=[latent for made in media for latent in made.latents],
            audio_latents=[latent for made in media for latent in made.audio_latents],
            floats=[arrays for made in media for arrays in made.floats],
            fps=resolved.fps if media[-1].frames else None,
            sample_rate=media[-1].sample_rate,
            request=resolved,
            requests=[output.request for output in outputs for _ in range(len(output.media))],
            model=record,
            metrics=metrics | totals([output.metrics for output in outputs], self.model.checkpoint.options.ranks),
            warnings=job.warnings,
            defaults=dict(self.resolved.sources),
        )


def accelerators_for(
    model: Model, registry: AcceleratorRegistry, request: Request, runs_fewer_steps: bool
) -> list[Accelerator]:
    """Return new accelerators for one run on a loaded model."""
    accelerators = registry.create(request.but(speedup=None) if runs_fewer_steps else request)
    if any(each.patches_forward for each in accelerators) and any(map(compiles_whole, model.denoisers)):
        cause = "this denoiser is compiled whole, so its blocks cannot change"
        raise RequestError(f"{cause}; use speedup", "cache_backend")
    return accelerators


def _actual_size(media: Media, resolved: ResolvedRequest, model: Model) -> dict[str, float]:
    """Return the size of the output, in those request fields that this pipeline takes."""
    found: dict[str, float] = {}
    if media.images:
        found["width"], found["height"] = media.images[0].size
    elif media.frames:
        found["num_frames"], found["height"], found["width"] = media.frames[0].shape[:3]
    elif media.sample_rate:
        found["audio_length"] = media.audio[0].shape[-1] / media.sample_rate
    of_input = ["num_frames"] if resolved.input_frames else []
    found = {field: value for field, value in found.items() if resolved.signature.parameter(field) or field in of_input}
    if media.frames and resolved.request.fps is None:
        found["fps"] = model.checkpoint.family.fps
    return found


def _size_warnings(resolved: ResolvedRequest, size: dict[str, float], media: Media) -> list[str]:
    slack, warnings = {"audio_length": 1.5 / (media.sample_rate or 1)}, []
    for field, value in size.items():
        if (wanted := getattr(resolved.request, field)) is None or abs(wanted - value) <= slack.get(field, 0):
            continue
        if field == "num_frames" and resolved.input_frames and resolved.asked.num_frames is None:
            warnings.append(
                f"video_path: the model made {value} frames from its {wanted}, as it makes only some lengths"
            )
        else:
            origin = "follows the input's shape" if resolved.sources.get(field) == FROM_INPUT else "was asked for"
            warnings.append(f"{field}: {wanted:g} {origin}, and the model adjusted it to {value:g}")
    return warnings
