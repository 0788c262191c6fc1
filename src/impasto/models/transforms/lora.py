"""The transform that loads the LoRAs given at start-up."""

from impasto.models.lora.adapters import Adapters
from impasto.models.model import Model, ModelTransform


class PreloadLoras(ModelTransform):
    """Loads the LoRAs before the denoiser is compiled, so that they are part of its graphs."""

    def apply(self, model: Model) -> None:
        model.adapters = Adapters(model.pipeline, model.modules, model.offload, model.device, model.held)
        model.adapters.preload(model.initial_loras, compiles=bool(model.options.compiling_option))
