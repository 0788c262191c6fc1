"""The transform that validates `quantization_ignored_layers`. The transforms that quantize leave those layers out."""

import torch

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import require_role, skeleton
from impasto.models.model import ModelTransform
from impasto.models.transforms.convolutions import convolutions_for
from impasto.models.transforms.quantization import method_for
from impasto.options import ModelOptions
from impasto.utils.module_paths import is_partial, matches_any

_FIELD = "quantization_ignored_layers"


class IgnoredLayers(ModelTransform):
    """Refuses a pattern that matches no module, and patterns that leave nothing to quantize."""

    def check(self, checkpoint: Checkpoint) -> None:
        options = checkpoint.options
        if not (patterns := options.quantization_ignored_layers):
            return
        if not options.quantization and options.int8_convolutions in (None, "vae"):
            remedy = "drop it, or add quantization or int8_convolutions denoiser"
            raise RequestError(f"no option quantizes the denoiser; {remedy}", _FIELD)
        denoisers = {name: skeleton(checkpoint, name) for name in require_role(checkpoint, "denoiser", _FIELD)}
        if unknown := next((name for name, module in denoisers.items() if module is None), None):
            raise RequestError(f"the layers of the {unknown} are not known from its configuration; drop it", _FIELD)
        paths = [path for module in denoisers.values() for path, _ in module.named_modules()]
        quantized = [path for module in denoisers.values() for path in layers_to_quantize(options, module)]
        if not quantized:
            raise RequestError("leaves no layer of the denoiser to quantize; name fewer", _FIELD)
        for pattern in patterns:
            if not is_partial(pattern) and not any(matches_any(path, [pattern]) for path in paths):
                cause = f"{pattern[:100]!r} matches no module of the {' or '.join(denoisers)}"
                raise RequestError(f"{cause}; give whole names from a path such as {quantized[0]}", _FIELD)


def layers_to_quantize(options: ModelOptions, denoiser: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Return the linear layers and the convolutions of a denoiser that the options ask to quantize, by path."""
    method = method_for(options, "denoiser")
    return {**(method.layers(denoiser) if method else {}), **convolutions_for(options, denoiser, "denoiser")}
