"""Encodes results and previews for the HTTP process. This runs in a thread pool, off the engine's thread."""

import time

from PIL import Image

from impasto.engine.job import Preview
from impasto.media.write import Audio, Video, encode_audio, encode_image, encode_mp4
from impasto.models.sampling.sizes import SIDES
from impasto.request import FIELDS, SAMPLING_FIELDS, storable
from impasto.result import Result
from impasto.server.protocol import Data, JobSpec, Outcome, Output, PreviewEvent
from impasto.server.worker.diffusion.inputs import check_task
from impasto.server.worker.diffusion.redaction import Redactor

_COUNTS = ("denoiser_calls_computed", "denoiser_calls_total", "blocks_computed", "blocks_total")
_RESUMED = ("resumed_from_step", "denoiser_calls_restored", "blocks_restored")  # only a resumed job has these
_THUMBNAIL = (640, 640)


class Encoder:
    """Turns a `Result` into encoded files and a report, with the server's paths removed."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor

    def outcome(self, result: Result, spec: JobSpec) -> Outcome:
        check_task(result.kind, spec.task)  # not every pipeline declares its kind of output
        started, metrics = time.perf_counter(), result.metrics
        outputs = [self._output(result, index, spec) for index in range(len(result.requests))]
        report = {name: metrics[name] for name in (*_COUNTS, *_RESUMED) if name in metrics} | {
            "inference_time_s": round(metrics["total_duration_ms"] / 1000, 4),
            "peak_memory_mb": metrics["memory_snapshots"]["after_forward"]["peak_reserved_mb"],
            "num_inference_steps": result.request.num_inference_steps,
            "defaults": result.defaults,
            "warnings": [self._redactor.warning(warning, spec) for warning in result.warnings],
            "stages": metrics["stages"] | {"media": (time.perf_counter() - started) * 1000},
        }
        return Outcome(outputs, report, _default_values(result, spec))

    def _output(self, result: Result, index: int, spec: JobSpec) -> Output:
        request = result.requests[index]
        facts: Data = {"seed": request.seed}
        hidden = {"cache_plan": True} if request.cache_plan else {}  # it is hidden anyway, so skip serializing it
        record = self._redactor.record(result.model | storable(request.but(**hidden)))
        if result.images:
            image = result.images[index]
            data = encode_image(image, spec.format, record, spec.compression)
            return Output(spec.format, data, facts | {"width": image.width, "height": image.height})
        audio = Audio(result.audio[index], result.sample_rate) if result.audio and result.sample_rate else None
        if result.frames and result.fps:
            return self._video(Video(result.frames[index], result.fps), audio, record, facts)
        assert audio
        channels, samples = audio.samples.shape
        facts |= {"sample_rate": audio.rate, "channels": channels, "audio_length": samples / audio.rate}
        return Output(spec.format, encode_audio(audio, spec.format), facts)

    def _video(self, video: Video, audio: Audio | None, record: Data, facts: Data) -> Output:
        data = encode_mp4(video, audio, record)
        thumbnail = Image.fromarray(video.frames[0])
        thumbnail.thumbnail(_THUMBNAIL)
        facts = facts | dict(zip(("num_frames", "height", "width"), video.frames.shape, strict=False))
        return Output("mp4", data, facts | {"fps": video.fps}, encode_image(thumbnail, "webp"))


def _default_values(result: Result, spec: JobSpec) -> Data:
    """Return the defaults that applied and that the job's route takes, and any size that the pipeline chose."""
    asked = {*spec.values, *spec.values.get("diffusers_kwargs", {})}
    defaulted, route = {*result.defaults, *SIDES} - asked, "edit" if spec.task == "image" else spec.task
    return {
        field: storable(value)
        for field, value in result.requests[0].given().items()
        if field in defaulted and field in SAMPLING_FIELDS and route in FIELDS[field].routes
    }


def preview_of(preview: Preview, spec: JobSpec) -> PreviewEvent:
    format = spec.format if spec.task == "image" else "webp"
    data = encode_image(preview.image, format, quality=spec.compression)
    return PreviewEvent(preview.output, preview.index, format, data, preview.image.width, preview.image.height)
