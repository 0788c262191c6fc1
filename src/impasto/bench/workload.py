"""The requests of `impasto bench serve`, and the times at which they arrive."""

import io
import itertools
import random
from collections.abc import Iterator
from typing import Any

from PIL import Image

from impasto.bench.client import MediaRequest
from impasto.bench.options import LoadTestOptions, RequestSize, Task
from impasto.errors import RequestError
from impasto.request import read_prompts
from impasto.utils.files import read_bytes

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".heic", ".avif")
_MAX_IMAGE_BYTES = 2**27
_SGLANG_TASKS: dict[str, Task] = {
    **{"T2V": "text-to-video", "TI2V": "text-to-video"},
    **{"I2V": "image-to-video", "I2I": "image-to-image"},
}

_Input = tuple[str, tuple[str, bytes] | None]  # a prompt, and an image's name and contents


def task_of(card: dict[str, Any]) -> Task:
    """Return the simplest task of a model, from its entry in Impasto's or SGLang's /v1/models."""
    if "video" in str(card.get("output")):
        return "image-to-video" if card.get("needs_image") else "text-to-video"
    if card.get("needs_image"):
        return "image-to-image"
    return _SGLANG_TASKS.get(str(card.get("task_type")), "text-to-image")


class Workload:
    """Draws the requests of one load test. Equal options give equal requests."""

    def __init__(self, options: LoadTestOptions, model: str | None, task: Task) -> None:
        self._options, self._model, self._task = options, model, task
        self._random = random.Random(options.random_request_seed)
        inputs = [*itertools.islice(itertools.cycle(self._inputs()), options.num_prompts)]
        sizes = self._sizes()
        self.requests = [self._request(*each, size) for each, size in zip(inputs, sizes, strict=True)]
        # Their prompts differ from the timed ones, whose embeddings a server would otherwise have cached.
        steps = {"num_inference_steps": options.warmup_inference_steps} if options.warmup_inference_steps else {}
        first = itertools.islice(itertools.cycle(zip(inputs, sizes, strict=True)), options.warmup_requests)
        self.warmups = [self._request(f"Again, {prompt}", image, size | steps) for (prompt, image), size in first]
        gaps = [self._random.expovariate(options.request_rate) for _ in inputs[1:]]
        self.arrivals = [*itertools.accumulate(gaps, initial=0.0)]  # in seconds from the start

    def _inputs(self) -> Iterator[_Input]:
        path, needs_image = self._options.dataset_path, self._task.startswith("image")
        image = _gradient(self._options) if needs_image else None
        if path is None:
            while True:
                yield f"{self._random.randrange(10**9)} boats and a lighthouse in a storm", image
        elif not path.is_dir():
            try:
                yield from ((prompt, image) for prompt in read_prompts(path))
            except RequestError as error:
                raise RequestError(error.reason, "dataset_path") from error
        elif not needs_image:
            raise RequestError(f"is a folder, and {self._task} takes no image; give a file, or --task", "dataset_path")
        elif files := sorted(file for file in path.iterdir() if file.suffix.lower() in _IMAGE_SUFFIXES):
            yield from ((file.stem, (file.name, read_bytes(file, "dataset_path", _MAX_IMAGE_BYTES))) for file in files)
        else:
            raise RequestError(
                f"{path} has no PNG, JPEG, WebP, HEIC or AVIF image; give a folder with some", "dataset_path"
            )

    def _sizes(self) -> list[dict[str, Any]]:
        options, choices = self._options, self._options.random_request_config
        common = RequestSize.pick(options.given())
        if not choices:
            return [common] * options.num_prompts
        drawn = self._random.choices(choices, [each.weight for each in choices], k=options.num_prompts)
        return [common | RequestSize.pick(each.given()) for each in drawn]

    def _request(self, prompt: str, image: tuple[str, bytes] | None, size: dict[str, Any]) -> MediaRequest:
        is_video = self._task.endswith("video")
        fields = {"model": self._model, "prompt": prompt, "guidance_scale": self._options.guidance_scale} | size
        if "width" in fields:
            fields["size"] = f"{fields.pop('width')}x{fields.pop('height')}"
        if not is_video:
            if for_videos := sorted(fields.keys() & {"num_frames", "fps"}):
                raise RequestError(
                    f"is for videos, and the task is {self._task}; drop it, or set --task", for_videos[0]
                )
            fields |= {"n": fields.pop("num_outputs_per_prompt", 1), "response_format": "b64_json"}
        given = {name: value for name, value in fields.items() if value is not None}
        return MediaRequest(is_video, given | self._options.extra_body, image)


def _gradient(size: RequestSize) -> tuple[str, bytes]:
    file = io.BytesIO()
    Image.radial_gradient("L").resize((size.width or 512, size.height or 512)).convert("RGB").save(file, "PNG")
    return "gradient.png", file.getvalue()
