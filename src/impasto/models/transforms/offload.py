"""Placing a model's components on the device, or in host memory with offload."""

from typing import TYPE_CHECKING

import torch

from impasto.errors import ModelError, RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for, skeleton
from impasto.models.memory.offload import FLAGS, LAYERWISE, Offload, streamed_layers
from impasto.models.partial_load import keep_part
from impasto.models.transforms.base import ModelTransform

if TYPE_CHECKING:
    from impasto.models.model import Model


class Placement(ModelTransform):
    """Moves each component to the device, or keeps it in host memory if its offload flag is set."""

    def check(self, checkpoint: Checkpoint) -> None:
        options = checkpoint.options
        for role, field in [*FLAGS.items(), ("denoiser", LAYERWISE)]:
            if getattr(options, field) and not parts_for(checkpoint, role):
                raise RequestError(f"{checkpoint.name} has no {role}; drop it", field)
        for name in parts_for(checkpoint, "denoiser") if options.dit_layerwise_offload else ():
            if (shape := skeleton(checkpoint, name)) is not None:
                streamed_layers(name, shape)

    def apply(self, model: "Model") -> None:
        try:
            model.offload = Offload(model.held, model.options, model.device)
        except torch.OutOfMemoryError as error:
            name = model.checkpoint.name
            raise ModelError(f"{name} does not fit on {model.device}; `impasto info {name}` gives flags") from error
        if model.part:
            keep_part(model.modules, model.part, model.device)
