"""The options of `impasto bench`."""

import json
import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from impasto.errors import RequestError
from impasto.utils.parsing import parse_json
from impasto.utils.schema import Float, Int, Schema, UserPath, one_or_many

ContenderName = Literal["stock", "stock-compiled", "plain", "speed", "given", "given-speed"]
Task = Literal["text-to-image", "image-to-image", "text-to-video", "image-to-video"]
DEFAULT_ROUNDS = 5

_MAX_SIDE = 16_384  # an input image of that size may have to be drawn


class ComparisonOptions(Schema):
    """The options of `impasto bench model`."""

    contenders: Annotated[list[ContenderName], Field(min_length=1), one_or_many] | None = Field(
        None, description="run only these, and compare them with the first"
    )
    rounds: Int | None = Field(
        None, ge=1, le=10_000, description=f"timed requests (default: {DEFAULT_ROUNDS}, or one for each prompt if more)"
    )
    # A prompt's length may be a shape to compile for.
    warmup_requests: Int | None = Field(None, ge=1, le=10_000, description="untimed requests (default: one a prompt)")
    interleave: bool = Field(False, description="keep all contenders loaded, and take turns in each round")
    output_file: UserPath | None = Field(None, description="write the results to this JSON file")


class RequestSize(Schema):
    """The fields that may differ between the requests of `impasto bench serve`. None leaves it to the server."""

    width: Int | None = Field(None, ge=1, le=_MAX_SIDE, description="in pixels; give it with --height")
    height: Int | None = Field(None, ge=1, le=_MAX_SIDE, description="in pixels")
    num_frames: Int | None = Field(None, ge=1, description="frames of video")
    fps: Int | None = Field(None, ge=1, description="frames a second")
    num_inference_steps: Int | None = Field(None, ge=1, description="denoising steps")
    num_outputs_per_prompt: Int | None = Field(None, ge=1, description="outputs of each request (default: 1)")


class WeightedSize(RequestSize):
    """An entry of `random_request_config`."""

    weight: Float = Field(gt=0, le=1e9)


def _from_json(value: object) -> object:
    return parse_json(value, "it", "random_request_config") if isinstance(value, str) else value


class LoadTestOptions(RequestSize):
    """The options of `impasto bench serve`, under the names of SGLang's bench_serving."""

    guidance_scale: Float | None = Field(None, description="the CFG scale")
    extra_body: dict[str, Any] = Field({}, description="more fields for every request")
    random_request_config: Annotated[tuple[WeightedSize, ...], BeforeValidator(_from_json)] = Field(
        (), description="a JSON list of sizes to draw from, each with a weight"
    )
    random_request_seed: Int = Field(42, description="draws the sizes, the prompts and the arrival times")
    base_url: str | None = Field(None, pattern="^https?://.", description="the server (default: from host and port)")
    host: str = Field("localhost", min_length=1, description="default: localhost")
    port: Int = Field(30000, ge=1, le=65535, description="default: 30000")
    api_key: str | None = Field(None, pattern="^[!-~]+$", description="sent as a bearer token")
    model: str | None = Field(None, description="default: the first that the server lists")
    task: Task | None = Field(None, description="default: as the server describes its model, or text-to-image")
    dataset: Literal["random", "vbench"] | None = Field(None, description="random, unless there is a --dataset-path")
    dataset_path: UserPath | None = Field(None, description="a file of prompts, or a folder of images named by them")
    num_prompts: Int = Field(10, ge=1, le=1_000_000, description="timed requests (default: 10)")
    max_concurrency: Int = Field(1, ge=1, description="the most requests in flight (default: 1)")
    request_rate: Float = Field(
        math.inf, gt=0, allow_inf_nan=True, description="Poisson arrivals a second (default: inf, or all at once)"
    )
    warmup_requests: Int = Field(1, ge=0, le=10_000, description="untimed requests before them (default: 1)")
    warmup_inference_steps: Int | None = Field(None, ge=1, description="their steps (default: as the timed ones)")
    timeout: Float = Field(3600, gt=0, description="seconds after which a request has failed (default: 3600)")
    ready_timeout: Float = Field(1200, ge=0, description="seconds to wait for the server to start (default: 1200)")
    poll_interval: Float = Field(0.1, gt=0, description="seconds between polls of a video job (default: 0.1)")
    disable_tqdm: bool = Field(False, description="show no progress")
    output_file: UserPath | None = Field(None, description="write the results to this JSON file")

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.base_url and self.model_fields_set & {"host", "port"}:
            raise RequestError("has the host and the port; drop it, or those", "base_url")
        if self.dataset == "vbench" and self.dataset_path is None:
            raise RequestError("nothing is downloaded; give its file as --dataset-path, or use random", "dataset")
        if self.dataset == "random" and self.dataset_path is not None:
            raise RequestError("is not read by the random dataset; drop one", "dataset_path")
        for field in ("model", "extra_body"):
            try:
                json.dumps(getattr(self, field), ensure_ascii=False, allow_nan=False).encode()
            except ValueError as error:
                raise RequestError("has NaN, infinity or text that is not UTF-8; correct it", field) from error
        for size in self.random_request_config or [self]:
            if (size.width or self.width) is None and (size.height or self.height):
                raise RequestError("needs a width too", "height")
            if (size.height or self.height) is None and (size.width or self.width):
                raise RequestError("needs a height too", "width")
        return self

    @property
    def url(self) -> str:
        """The server's root, with no /v1."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return (self.base_url or f"http://{host}:{self.port}").rstrip("/").removesuffix("/v1")
