"""Keeping only this rank's shard of each denoiser, for tensor parallelism."""

from typing import TYPE_CHECKING

from impasto.models.transforms.base import ModelTransform

if TYPE_CHECKING:
    from impasto.models.model import Model


class Sharding(ModelTransform):
    """Shards the denoisers before they go to the device, which then never holds more than its shard."""

    def apply(self, model: "Model") -> None:
        if model.shard:
            for denoiser in model.held_in_role("denoiser").values():
                model.shard(denoiser)
