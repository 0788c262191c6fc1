"""The transforms for the LoRAs given at start-up: loading them, and merging a lone one in the speed mode."""

from impasto.models.lora.adapters import Adapters
from impasto.models.model import Model, ModelTransform


class PreloadLoras(ModelTransform):
    """Loads the LoRAs before the denoiser is compiled, so that they are part of its graphs."""

    def apply(self, model: Model) -> None:
        model.adapters = Adapters(model.pipeline, model.modules, model.offload, model.device, model.held)
        model.adapters.preload(model.initial_loras, compiles=bool(model.options.compiling_option))


class MergeLoneLora(ModelTransform):
    """Has the speed mode's only LoRA merged at the warm-up's scale, which every rank learns from its first call."""

    def apply(self, model: Model) -> None:
        if model.options.performance_mode == "speed" and model.initial_loras:
            model.adapters.merge_at_first_use([name for name in model.held if name not in model.borrowed])
