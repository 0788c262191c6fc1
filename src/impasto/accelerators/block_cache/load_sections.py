"""The sections of cache-dit's YAML that stand for load options: attention, quantization and parallelism."""

from collections.abc import Mapping
from typing import Any

from impasto.errors import RequestError
from impasto.options import ModelOptions
from impasto.utils.rules import (
    Rule,
    Rules,
    Translation,
    by_value,
    each,
    ignored,
    renamed,
    sets,
    translate,
    unsupported,
)
from impasto.utils.schema import listed

SECTIONS = ("attention_backend", "quantize_config", "parallelism_config")
DEGREES = ("ulysses_degree", "ring_degree", "tp_size")

_QUANT_TYPES = {
    "float8_per_row": "fp8-matmul",
    "float8_weight_only": "fp8",
    "int8_per_row": "int8-matmul",
    "int8_weight_only": "int8",
    "bitsandbytes_4bit": "bnb-4bit",
}
_QUANTIZE: Rules = {
    "quant_type": by_value(
        {theirs: sets(quantization=ours) for theirs, ours in _QUANT_TYPES.items()},
        unsupported(f"give one of {', '.join(_QUANT_TYPES)}"),
    ),
    # cache-dit leaves out a layer whose name holds one of these texts.
    "exclude_layers": Rule(lambda texts, _: {"quantization_ignored_layers": [f"*{t}*" for t in listed(texts)] or None}),
    "components_to_quantize": unsupported("keep only the transformer, and use --text-encoder-quantization"),
    "precision_plan": unsupported("one method applies to every layer that exclude_layers does not name"),
    "regional_quantize": unsupported("drop it", True),
    **each("backend verbose per_tensor_fallback repeated_blocks svdq_kwargs serialize_to", ignored()),
    "*": unsupported("drop it"),
}
_PARALLELISM: Rules = {
    **each("ulysses_size ulysses", renamed("ulysses_degree")),
    **each("ring_size ring", renamed("ring_degree")),
    **each("tp_size tp", renamed("tp_size")),
    "attention_backend": renamed("attention_backend"),
    "backend": unsupported("drop it", "auto", "cache_dit", "native_diffuser", "native_pytorch", "native_hybrid"),
    "extra_parallel_modules": ignored("the encoders and the VAE run on one rank"),
    "*ulysses_float8": unsupported("drop it", False),
    "use_ray": unsupported("run `impasto serve` with --ray-address", False),
    **each("*ulysses_anything *ulysses_async ring_rotate_method ring_convert_to_fp32 ray_*", ignored()),
    "extra_parallel_kwargs": unsupported("drop it"),
    "*_size": unsupported("drop it", 1),
    "*": unsupported("drop it"),
}


def translate_sections(data: Mapping[str, Any]) -> Translation:
    """Return the load options that the sections stand for. A degree may still be `auto`."""
    result = Translation()
    for name, flatten, rules in (
        ("quantize_config", _flat_quantization, _QUANTIZE),
        ("parallelism_config", _flat_parallelism, _PARALLELISM),
    ):
        if not isinstance(section := data.get(name) or {}, Mapping):
            result.errors.append(RequestError("should be a map", name))
            continue
        found = translate(flatten(dict(section)), rules)
        result.values |= {option: value for option, value in found.values.items() if value is not None}
        result.origins |= {option: f"{name}.{key}" for option, key in found.origins.items()}
        result.notes |= {f"{name}.{key}": note for key, note in found.notes.items()}
        result.errors += [RequestError(error.reason, f"{name}.{error.field}") for error in found.errors]
    if data.get("attention_backend"):
        result.values["attention_backend"] = data["attention_backend"]
    if len(auto_degrees(result.values)) > 1:
        result.errors.append(RequestError("has several sizes that are auto; keep one", "parallelism_config"))
    return result


def auto_degrees(options: Mapping[str, object]) -> list[str]:
    return [name for name in DEGREES if str(options.get(name)).lower() == "auto"]


def resolve_auto(options: Mapping[str, Any], given: Mapping[str, object]) -> dict[str, Any]:
    """Give an `auto` degree the ranks that the other degrees leave. `given` are the load options from elsewhere."""
    auto = auto_degrees(options)
    fixed = {name: value for name, value in options.items() if name not in auto}
    if not auto:
        return fixed
    asked = ModelOptions.parse(fixed | {name: value for name, value in given.items() if value is not None})
    if auto != ["tp_size"] and (asked.sp_degree or asked.sp_size):
        return fixed
    left = asked.ranks // (
        (2 if asked.enable_cfg_parallel else 1) * (asked.sequence_degree or 1) * (asked.tp_size or 1)
    )
    return fixed | ({auto[0]: left} if left > 1 else {})


def _flat_quantization(section: dict[str, Any]) -> dict[str, Any]:
    """Lift the transformer's own settings to the top, and fill in cache-dit's default method."""
    components = section.get("components_to_quantize")
    if components == ["transformer"]:
        del section["components_to_quantize"]
    elif isinstance(components, Mapping) and isinstance(components.get("transformer"), Mapping):
        others = {name: settings for name, settings in components.items() if name != "transformer"}
        section |= {**components["transformer"], "components_to_quantize": others}
    return section and section | {"quant_type": section.get("quant_type") or "float8_per_row"}


def _flat_parallelism(section: dict[str, Any]) -> dict[str, Any]:
    """Lift the keys of `parallel_kwargs`, where older files have them."""
    if isinstance(section.get("parallel_kwargs"), Mapping):
        section |= section.pop("parallel_kwargs")
    return section
