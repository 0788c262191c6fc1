"""The diffusion graph's options and stages."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from impasto.errors import RequestError
from impasto.graph.config.fields import Arguments
from impasto.graph.config.graph_config import GraphConfig
from impasto.options import ModelOptions
from impasto.request import DEFAULT_FIELDS, Request

PARTS = ("encode", "denoise", "decode")


class DiffusionConfig(GraphConfig):
    """A graph that runs one diffusers model as the stages encode, denoise and decode."""

    roles: ClassVar[Mapping[str, str]] = {part: part for part in PARTS}
    core_weights: ClassVar[Mapping[str, float]] = {"denoise": 4}

    options: Arguments = Field(default_factory=dict, description="an engine's load options and defaults")

    def build(self) -> dict[str, object]:
        defaults = {key: value for key, value in self.options.items() if key in DEFAULT_FIELDS}
        load = {key: value for key, value in self.options.items() if key not in defaults}
        Request.parse(defaults)
        model = ModelOptions.parse(load | {"model_path": self.model_path})
        if self.ray_address is not None:
            _validate_for_ray(model)
        if model.upsampler_path:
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


def _validate_for_ray(model: ModelOptions) -> None:
    """Refuse GPUs or ranks in the engine options, as Ray reserves only what the placement plan counts."""
    if model.gpu_ids or model.device not in ("auto", "cpu"):
        cause = "cannot give the roles a GPU on Ray; drop it, and give each its own, as in --denoise-gpu 0"
        raise RequestError(cause, "gpu_ids" if model.gpu_ids else "device")
    if model.ranks > 1:
        cause = "reserves no resources for a role's further ranks"
        raise RequestError(f"{cause}; serve the model on Ray with no graph", "ray_address")
