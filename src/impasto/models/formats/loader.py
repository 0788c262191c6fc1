"""Builds a component from its config, and fills it from files one tensor at a time.

Only one tensor is ever in memory beside the model, so peak host memory is close to the model's final size.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import diffusers
import torch

from impasto.errors import GenerationError
from impasto.models.default_dtype import own_default_dtype
from impasto.models.formats.converters import Component
from impasto.models.formats.matching import Match, dtype_of, keeps_quantized, tied_names
from impasto.models.formats.pruned import prune_like
from impasto.models.formats.quantized import Quantized, frozen, set_quantized
from impasto.models.formats.stored import INT8, StoredWeight
from impasto.models.formats.tracing import Recipe
from impasto.models.loader_patches import empty_parameters

if TYPE_CHECKING:
    from impasto.models.transforms.quantization import Method

_VALIDATED_ROWS = 128


def empty_model(model_class: type[Component], config: Mapping[str, object], dtype: torch.dtype) -> Component:
    """Build the model with its parameters on the meta device, and its buffers as `from_pretrained` computes them."""
    # The base model's quantization_config describes the weights in its folder, which are not the ones loaded here.
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    with own_default_dtype(), empty_parameters():
        torch.set_default_dtype(dtype)
        if issubclass(model_class, diffusers.ModelMixin):
            return model_class.from_config(config).eval()
        model = model_class._from_config(model_class.config_class.from_dict(config), dtype=dtype)
    model.tie_weights()
    return model.eval()


def fill(model: Component, found: Match, dtype: torch.dtype, method: "Method | None", device: torch.device) -> None:
    """Load the matched weights into the model, in host memory. Raise ValueError for an invalid weight.

    If `method` is given, each layer that it covers is quantized on `device` as soon as it is read.
    """
    prune_like(model, found.weights)
    ties, shapes = tied_names(model), {key: tensor.shape for key, tensor in model.state_dict().items()}
    to_quantize = {f"{path}.weight": layer for path, layer in method.layers(model).items()} if method else {}
    read = functools.lru_cache(maxsize=1)(lambda key: _read(key, found.weights[key], dtype))
    # Sorted by source, so that a fused layer is read once for all its parts.
    for key, recipe in sorted(found.recipes.items(), key=lambda item: list(item[1].sources)):
        value, own_dtype = _compute(recipe, read), dtype_of(model, key, dtype)
        names = [name for name in ties[key] if name == key or name not in found.recipes]
        if isinstance(value, Quantized):
            is_final = key not in to_quantize or (value.format == INT8 and value.settings.get("convrot"))
            if is_final and value.shape == shapes[key] and keeps_quantized(model, names):
                layers = [model.get_submodule(name.removesuffix(".weight")) for name in names]
                weight_only = value.weight_only and key not in to_quantize
                set_quantized(layers, replace(value, weight_only=weight_only), own_dtype)
                continue
            value = value.dequantize(torch.float32)
        if method and method.quantize and key in to_quantize:
            method.quantize(to_quantize[key], value.reshape(shapes[key]), own_dtype, device)
        else:
            _set(model, names, value.reshape(shapes[key]), own_dtype)
    _tie_equal_weights(model, ties)
    for path in found.absent:
        _stub_out(model, path)


def _read(key: str, stored: StoredWeight, dtype: torch.dtype) -> torch.Tensor | Quantized:
    if stored.format is None:
        return stored.data.read()
    try:
        weight = Quantized.read(stored, dtype)
        _validate(weight)
    except (ValueError, RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"{key} is not valid {stored.format}: {error}") from error
    return weight


def _validate(weight: Quantized) -> None:
    """Dequantize a few rows, so that bad settings, such as a rotation's size, fail now and not in the first request."""
    if weight.has_rows and "proj_up" not in weight.parts:  # SVDQuant would need a full-width matmul
        weight.rows(torch.arange(min(weight.shape[0], _VALIDATED_ROWS))).dequantize(torch.float32)


def _compute(recipe: Recipe, read: Callable[[str], torch.Tensor | Quantized]) -> torch.Tensor | Quantized:
    if len(recipe.sources) == 1 and isinstance(weight := read(next(iter(recipe.sources))), Quantized):
        rows = recipe.rows()
        if rows is not None and torch.equal(rows, torch.arange(weight.shape[0])):
            return weight
        if rows is not None and weight.has_rows:
            return weight.rows(rows)
    return recipe.compute(lambda key: v.dequantize(torch.float32) if isinstance(v := read(key), Quantized) else v)


def _set(model: Component, names: list[str], value: torch.Tensor, dtype: torch.dtype) -> None:
    wanted = dtype if value.is_floating_point() else value.dtype
    tensor = value.to(wanted, copy=True, memory_format=torch.contiguous_format)  # a view would keep all of its source
    parameter = frozen(tensor)
    for path, _, attribute in (name.rpartition(".") for name in names):
        layer = model.get_submodule(path)
        setattr(layer, attribute, tensor if attribute in layer._buffers else parameter)


def _tie_equal_weights(model: Component, ties: Mapping[str, list[str]]) -> None:
    """Tie weights again that the file stores under each of their names. An embedding is too large to keep twice."""
    loaded = dict(model.named_parameters(remove_duplicate=False))
    for key, (first, *_) in ties.items():
        if key != first and key in loaded and first in loaded and torch.equal(loaded[key], loaded[first]):
            path, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(path), attribute, loaded[first])


def _stub_out(model: Component, path: str) -> None:
    """Free a module that the file has no weights for. Calling it then raises an error or returns NaN."""
    module = model.get_submodule(path)

    def refuse(*args: object, **kwargs: object) -> None:
        raise GenerationError(f"this request needs the text encoder's {path}, which its file lacks; give a whole one")

    def not_a_number(hidden_states: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        return hidden_states.new_full((), torch.nan).expand_as(hidden_states)

    for part in module.modules():
        for name, parameter in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            part._parameters[name] = frozen(torch.empty(0, dtype=parameter.dtype))
    is_vision = "vis" in path or "projector" in path
    module.forward = refuse if is_vision else not_a_number  # the last layers run even if their output is unused
    if not is_vision and hasattr(model, "generate"):
        model.generate = refuse
