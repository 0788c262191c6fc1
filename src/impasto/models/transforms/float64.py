"""Keeping float64 off a device that has none."""

from typing import TYPE_CHECKING

from impasto.models import devices
from impasto.models.transforms.base import ModelTransform

if TYPE_CHECKING:
    from impasto.models.model import Model


class AvoidFloat64(ModelTransform):
    """Has rotary embeddings computed in float32 on MPS.

    Most of diffusers' models do so by themselves. Those of the LTX-2 line have a switch instead.
    """

    def apply(self, model: "Model") -> None:
        if model.device.type in devices.WITHOUT_FLOAT64:
            for module in (part for component in model.held.values() for part in component.modules()):
                if vars(module).get("double_precision"):
                    module.double_precision = False  # type: ignore[assignment]
