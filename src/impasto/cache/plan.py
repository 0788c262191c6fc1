"""The plan file: which steps call the denoiser, how the rest are forecast, and what that was fitted for."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from impasto.errors import RequestError
from impasto.files import read_json, write_text
from impasto.schema import Schema

VERSION = 1
MAX_DEPTH = 8


class Weights(Schema):
    """A step's output as a weighted sum. Both lists run from the newest back."""

    outputs: list[float] = Field(min_length=1, max_length=MAX_DEPTH)  # the real outputs so far
    latents: list[float]  # this step's latent, then the latent at each of those outputs

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.latents) != len(self.outputs) + 1:
            raise ValueError("latents must be one longer than outputs")
        return self


class Target(Schema):
    """A model, a sampler and a request, as far as a plan depends on them."""

    model: str
    fingerprint: str
    scheduler: str
    scheduler_settings: dict[str, Any]
    num_inference_steps: int | None = None
    settings: dict[str, Any]  # size, guidance and the like
    delivered: dict[str, Any] = Field(default_factory=dict)  # the size that came out, given or not


class Score(Schema):
    """As measured on outputs that were not fitted on."""

    samples: int
    cut: float
    speed: float
    mean_psnr: float
    worst_psnr: float


class Plan(Schema):
    version: Literal[1] = 1
    fitted_for: Target
    steps: int = Field(ge=1)  # of the sampler, over all its loops; Heun takes two for each inference step
    first_loop: int = Field(ge=1)  # the steps that the sampler announces for its first loop
    computed: list[int]
    weights: list[list[Weights | None]] = Field([], repr=False)  # [step][stream]; else the unfitted rule
    cache_config: dict[str, Any] | None = None  # the block cache's settings, where that scored best
    score: Score | None = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.computed[:1] != [0] or self.computed != sorted(set(self.computed)) or self.computed[-1] >= self.steps:
            raise ValueError(f"computed must rise from 0 and stay under {self.steps}")
        if len(self.weights) not in (0, self.steps):
            raise ValueError(f"weights has {len(self.weights)} rows for {self.steps} steps")
        return self

    @classmethod
    def load(cls, source: Any) -> Self:
        """From a path, or from the data of a plan file."""
        if isinstance(source, cls):
            return source
        is_path = isinstance(source, str | os.PathLike)
        name, data = (source, read_json(Path(source), "cache_plan")) if is_path else ("the value", source)
        cure = "make one with `impasto tune`"
        if not isinstance(data, Mapping) or "version" not in data:
            raise RequestError(f"{name} is not a plan; {cure}", "cache_plan")
        if data["version"] != VERSION:
            found = f"{name} has format version {data['version']}, and this Impasto reads {VERSION}"
            raise RequestError(f"{found}; upgrade, or {cure}", "cache_plan")
        try:
            return cls.parse(data)
        except RequestError as error:
            raise RequestError(f"{name} is damaged ({error}); {cure}", "cache_plan") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        write_text(Path(path), self.model_dump_json(indent=1) + "\n")
