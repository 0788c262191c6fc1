"""The contenders of `impasto bench model`, and the options that each one gets. This module must not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from impasto.bench.options import ContenderName
from impasto.errors import RequestError
from impasto.options import ATTACHMENTS, OFFLOAD_FIELDS, ModelOptions
from impasto.request import LORA_FIELDS, PIPELINE_FIELDS, Request, storable

# These say what is computed and where, so every contender gets them. Any other option is under test.
_SHARED = {
    *("model_path", "base_model", "revision", "variant", "trust_remote_code", "code_path", "backend", "upsampler_path"),
    *("transformer_weights_path", "text_encoder_path", "vae_path", *ATTACHMENTS, "textual_inversion_token"),
    *("device", "dit_precision", "vae_precision", "vae_tiling", "vae_slicing", "auto_offload", *OFFLOAD_FIELDS),
    *("batching_max_size", "warmup_request"),
    "ip_adapter_scale",
    *("seed", "generator_device", "scheduler", "scheduler_config", "diffusers_kwargs", *PIPELINE_FIELDS, *LORA_FIELDS),
}
_SPEED = {"performance_mode": "speed"}


@dataclass(frozen=True)
class Contender:
    """One way to run the model. `options` has both load options and request fields, as JSON data."""

    name: ContenderName
    options: dict[str, Any]

    @property
    def is_stock(self) -> bool:
        return self.name in ("stock", "stock-compiled")

    @property
    def under_test(self) -> dict[str, Any]:
        """The options that set this contender apart from plain Impasto."""
        return {name: value for name, value in self.options.items() if name not in _SHARED}


def choose_contenders(model: ModelOptions, request: Request, names: Sequence[ContenderName] | None) -> list[Contender]:
    """Return the named contenders, or else all that differ from each other."""
    changed = {name: value for name, value in model if value != ModelOptions.model_fields[name].default}
    given = storable(changed | request.given())
    shared = {name: value for name, value in given.items() if name in _SHARED}
    options: dict[ContenderName, dict[str, Any]] = {
        **{"stock": shared, "stock-compiled": shared, "plain": shared, "speed": shared | _SPEED},
        **{"given": given, "given-speed": given | _SPEED},
    }
    if names is None:
        ours = list(options)[2:]
        distinct = [name for i, name in enumerate(ours) if all(options[name] != options[other] for other in ours[:i])]
        names = ["stock", "stock-compiled", *distinct]
    contenders = [Contender(name, options[name]) for name in dict.fromkeys(names)]
    for field, value in given.items():
        if all(contender.options.get(field) != value for contender in contenders):
            raise RequestError("applies to none of these contenders; add given or given-speed, or drop it", field)
    return contenders
