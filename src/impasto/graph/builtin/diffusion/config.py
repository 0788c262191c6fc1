"""The diffusion graph's options and shape."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from impasto.errors import RequestError
from impasto.graph.config import GraphConfig
from impasto.graph.fields import Arguments
from impasto.options import ModelOptions
from impasto.request import CACHE_FIELDS, LORA_FIELDS, Request

PARTS = ("encode", "denoise", "decode")


class DiffusionConfig(GraphConfig):
    roles: ClassVar[Mapping[str, str]] = {part: part for part in PARTS}

    options: Arguments = Field(default_factory=dict, description="the load, cache and LoRA options of an engine")

    def build(self) -> dict[str, Any]:
        defaults = {key: value for key, value in self.options.items() if key in CACHE_FIELDS + LORA_FIELDS}
        load = {key: value for key, value in self.options.items() if key not in defaults}
        Request.parse(defaults)
        if ModelOptions.parse(load | {"model_path": self.model_path}).upsampler_path:
            raise RequestError("two stages of denoising cannot be split among processes; drop it", "upsampler_path")
        stages = [
            {
                "name": part,
                "factory": "impasto.graph.builtin.diffusion.stages.PartStage",
                "factory_args": {"part": part, "options": self.options},
                **({"next": following} if following else {"terminal": True}),
            }
            for part, following in zip(PARTS, (*PARTS[1:], None), strict=True)
        ]
        return {"name": "diffusion", "stages": stages}
