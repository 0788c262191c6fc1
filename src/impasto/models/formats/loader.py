"""Builds a component from its config, and fills it from files one tensor at a time.

Only one tensor is ever in memory beside the model, so the peak of host memory is close to the final size.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import accelerate
import diffusers
import torch

from impasto.errors import GenerationError
from impasto.models.formats.conversion import Recipe
from impasto.models.formats.layers import set_quantized
from impasto.models.formats.matching import Match, dtype_of, keeps_quantized, tied_names
from impasto.models.formats.quantized import Quantized
from impasto.models.formats.stored import INT8, StoredWeight

if TYPE_CHECKING:
    from impasto.models.transforms.quantization import Method

_TRIAL_ROWS = 128


def empty_model(model_class: Any, config: dict[str, Any], dtype: torch.dtype) -> Any:
    """The model with its parameters on the meta device, and its buffers as `from_pretrained` computes them."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}  # of the folder's weights
    with accelerate.init_empty_weights(include_buffers=False), _default_dtype(dtype):
        if issubclass(model_class, diffusers.ModelMixin):
            return model_class.from_config(config).eval()
        model = model_class._from_config(model_class.config_class.from_dict(config), dtype=dtype)
    model.tie_weights()
    return model.eval()


def fill(model: Any, found: Match, dtype: torch.dtype, method: "Method | None", device: torch.device) -> None:
    """Put the matched weights into the model, in host memory. It raises ValueError for one that is not valid.

    A `method` quantizes each of its layers as it is read, on `device`.
    """
    ties, shapes = tied_names(model), {key: tensor.shape for key, tensor in model.state_dict().items()}
    to_quantize = {f"{path}.weight": layer for path, layer in method.layers(model).items()} if method else {}
    read = functools.lru_cache(maxsize=1)(lambda key: _read(key, found.weights[key], dtype))
    # In the order of the sources, so that a fused layer is read once for all its parts.
    for key, recipe in sorted(found.recipes.items(), key=lambda item: list(item[1].sources)):
        value, own_dtype = _compute(recipe, read), dtype_of(model, key, dtype)
        names = [name for name in ties[key] if name == key or name not in found.recipes]
        if isinstance(value, Quantized):
            is_final = key not in to_quantize or (value.format == INT8 and value.settings.get("convrot"))
            if is_final and value.shape == shapes[key] and keeps_quantized(model, names):
                layers = [model.get_submodule(name.removesuffix(".weight")) for name in names]
                set_quantized(
                    layers, replace(value, weight_only=value.weight_only and key not in to_quantize), own_dtype
                )
                continue
            value = value.dequantize(torch.float32)
        if method and method.quantize and key in to_quantize:
            method.quantize(to_quantize[key], value.reshape(shapes[key]), own_dtype, device)
        else:
            _set(model, names, value.reshape(shapes[key]), own_dtype)
    _tie_equal_weights(model, ties)
    for path in found.absent:
        _leave_out(model, path)


def _read(key: str, stored: StoredWeight, dtype: torch.dtype) -> torch.Tensor | Quantized:
    if stored.format is None:
        return stored.data.read()
    try:
        weight = Quantized.read(stored, dtype)
        _try_out(weight)
    except (ValueError, RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"{key} is not valid {stored.format}: {error}") from error
    return weight


def _try_out(weight: Quantized) -> None:
    """Settings that do not suit the weight, such as a rotation's size, would otherwise fail in the first request."""
    if weight.has_rows and "proj_up" not in weight.parts:  # SVDQuant dequantizes by a product of the full width
        weight.rows(torch.arange(min(weight.shape[0], _TRIAL_ROWS))).dequantize(torch.float32)


def _compute(recipe: Recipe, read: Callable[[str], torch.Tensor | Quantized]) -> torch.Tensor | Quantized:
    if len(recipe.sources) == 1 and isinstance(weight := read(next(iter(recipe.sources))), Quantized):
        rows = recipe.rows()
        if rows is not None and torch.equal(rows, torch.arange(weight.shape[0])):
            return weight
        if rows is not None and weight.has_rows:
            return weight.rows(rows)
    return recipe.compute(lambda key: v.dequantize(torch.float32) if isinstance(v := read(key), Quantized) else v)


def _set(model: Any, names: list[str], value: torch.Tensor, dtype: torch.dtype) -> None:
    wanted = dtype if value.is_floating_point() else value.dtype
    tensor = value.to(wanted, copy=True, memory_format=torch.contiguous_format)  # a view would keep all of its source
    parameter = torch.nn.Parameter(tensor, requires_grad=False)
    for path, _, attribute in (name.rpartition(".") for name in names):
        layer = model.get_submodule(path)
        setattr(layer, attribute, tensor if attribute in layer._buffers else parameter)


def _tie_equal_weights(model: Any, ties: Mapping[str, list[str]]) -> None:
    """A file may hold a tied weight under each of its names, and an embedding table is too large to keep twice."""
    loaded = dict(model.named_parameters(remove_duplicate=False))
    for key, (first, *_) in ties.items():
        if key != first and key in loaded and first in loaded and torch.equal(loaded[key], loaded[first]):
            path, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(path), attribute, loaded[first])


def _leave_out(model: Any, path: str) -> None:
    """Make a module that has no weights take no memory, and make sure that no output can come from it unnoticed."""
    module = model.get_submodule(path)

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise GenerationError(f"this request needs the text encoder's {path}, which its file lacks; give a whole one")

    def not_a_number(hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return hidden_states.new_full((), torch.nan).expand_as(hidden_states)

    for part in module.modules():
        part._parameters = {name: p if p is None else _empty_like(p) for name, p in part._parameters.items()}
    is_vision = "vis" in path or "projector" in path
    module.forward = refuse if is_vision else not_a_number  # the later layers run even if nothing reads them
    if not is_vision and hasattr(model, "generate"):
        model.generate = refuse


def _empty_like(parameter: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(0, dtype=parameter.dtype), requires_grad=False)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
