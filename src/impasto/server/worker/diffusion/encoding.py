"""A result as bytes and plain data. This runs in a pool, off the device's thread."""

import tempfile
import time
from pathlib import Path

from PIL import Image

from impasto.engine.job import Preview
from impasto.media.write import Audio, Video, encode_audio, encode_image, write_mp4
from impasto.request import storable
from impasto.result import Result
from impasto.server.errors import cannot_write
from impasto.server.protocol import Data, JobSpec, Output
from impasto.server.worker.diffusion.inputs import check_task
from impasto.server.worker.diffusion.privacy import Privacy

_COUNTS = ("denoiser_calls_computed", "denoiser_calls_total", "blocks_computed", "blocks_total")
_THUMBNAIL = (640, 640)


class Encoder:
    def __init__(self, scratch: str | None, privacy: Privacy) -> None:
        self._scratch = Path(scratch or tempfile.gettempdir())
        self._privacy = privacy

    def outcome(self, result: Result, order: JobSpec) -> Data:
        check_task(result.kind, order.task)  # a pipeline need not say beforehand what it makes
        started, metrics = time.perf_counter(), result.metrics
        outputs = [self._output(result, index, order) for index in range(len(result.requests))]
        report = {name: metrics[name] for name in _COUNTS} | {
            "inference_time_s": round(metrics["total_duration_ms"] / 1000, 4),
            "peak_memory_mb": metrics["memory_snapshots"]["after_forward"]["peak_reserved_mb"],
            "num_inference_steps": result.request.num_inference_steps,
            "defaults": result.defaults,
            "warnings": [self._privacy.warning(warning, order) for warning in result.warnings],
            "stages": metrics["stages"] | {"media": (time.perf_counter() - started) * 1000},
        }
        return {"outputs": outputs, "report": report}

    def _output(self, result: Result, index: int, order: JobSpec) -> Output:
        request = result.requests[index]
        facts: Data = {"seed": request.seed}
        hidden = {"cache_plan": True} if request.cache_plan else {}  # spares copying its weights
        record = self._privacy.record(result.model | storable(request.but(**hidden)))
        if result.images:
            picture = result.images[index]
            data = encode_image(picture, order.format, record, order.compression)
            return Output(order.format, data, facts | {"width": picture.width, "height": picture.height})
        sound = Audio(result.audio[index], result.sample_rate) if result.audio and result.sample_rate else None
        if result.frames and result.fps:
            return self._video(Video(result.frames[index], result.fps), sound, record, facts)
        assert sound
        channels, samples = sound.samples.shape
        facts |= {"sample_rate": sound.rate, "channels": channels, "audio_length": samples / sound.rate}
        return Output(order.format, encode_audio(sound, order.format), facts)

    def _video(self, video: Video, sound: Audio | None, record: Data, facts: Data) -> Output:
        try:
            self._scratch.mkdir(mode=0o700, parents=True, exist_ok=True)  # someone may have deleted it to free the disk
            # A file, because FFmpeg reads an MP4 back by its name to put the index first.
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                write_mp4(path := Path(folder, "video.mp4"), video, sound, record)
                data = path.read_bytes()
        except OSError as error:
            raise cannot_write(error) from error
        thumbnail = Image.fromarray(video.frames[0])
        thumbnail.thumbnail(_THUMBNAIL)
        facts = facts | dict(zip(("num_frames", "height", "width"), video.frames.shape, strict=False))
        return Output("mp4", data, facts | {"fps": video.fps}, encode_image(thumbnail, "webp"))


def preview_of(preview: Preview, order: JobSpec) -> Data:
    format = order.format if order.task == "image" else "webp"
    data = encode_image(preview.image, format, quality=order.compression)
    size = {"width": preview.image.width, "height": preview.image.height}
    return {"output": preview.output, "index": preview.index, "format": format, "data": data} | size
