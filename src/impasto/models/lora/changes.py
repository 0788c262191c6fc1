"""Turns a LoRA file into changes to a pipeline's parameters. Every tensor is used, or a ValueError says why not."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors
import torch
from diffusers import DiffusionPipeline
from torch.nn import Module

from impasto.errors import one_line, some_of
from impasto.models.lora.file import LayerKeys, LoraFile
from impasto.models.lora.layers import Change, adds_to_output
from impasto.models.lora.matching import Destination, LayerMatcher
from impasto.models.lora.original_names import WIDENED_INPUTS
from impasto.models.lora.updates import LowRank, Update, build_updates

_COMPUTE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass
class _Layer:
    """The updates and the DoRA magnitude that a file holds for one layer, in float32."""

    name: str
    weight: Update | None
    bias: Update | None
    magnitude: torch.Tensor | None

    @property
    def updates(self) -> list[Update]:
        return [update for update in (self.weight, self.bias) if update is not None]

    @property
    def outputs(self) -> int:
        return self.updates[0].shape[0]

    @property
    def does_nothing(self) -> bool:
        return self.magnitude is None and all(update.is_zero() for update in self.updates)


class LoraChanges:
    """The changes that a file makes, each in the dtype and on the device of its parameter.

    `target` limits them to one component. Components not in `held` have no weights here, and are only validated.
    """

    def __init__(
        self,
        file: LoraFile,
        target: str | None,
        pipeline: DiffusionPipeline,
        modules: Mapping[str, Module],
        held: Collection[str],
    ) -> None:
        self._file, self._modules, self._held = file, modules, held
        self._found: dict[tuple[Module, str], tuple[str, Destination, Change]] = {}
        self.left_out: set[str] = set()  # components that the file has layers for, outside the target
        reached = False
        with safetensors.safe_open(file.path, "pt") as self._tensors:
            for keys, dests in self._match(LayerMatcher(modules, file.layers, target), pipeline):
                if target and target not in dests:
                    self.left_out.update(dests)
                    continue
                reached = True
                for component in [target] if target else dests:
                    self._add(self._read(keys), dests[component])
        if not reached:
            raise ValueError(f"it has layers for {', '.join(sorted(self.left_out))}, and none for {target}")

    def __iter__(self) -> Iterator[tuple[Module, str, Change]]:
        """Yield each changed module, the name of its parameter, and the change."""
        return ((module, parameter, change) for (module, parameter), (*_, change) in self._found.items())

    def _match(
        self, matcher: LayerMatcher, pipeline: DiffusionPipeline
    ) -> list[tuple[LayerKeys, dict[str, list[Destination]]]]:
        found = {keys.name: matcher.find(keys.name) for keys in self._file.layers}
        # An all-zero update need not match. Extracted LoRAs have some, for layers that the pipeline lacks.
        read = ((keys, self._read(keys)) for keys in self._file.layers if not found[keys.name])
        unknown = [(keys, layer.outputs) for keys, layer in read if not layer.does_nothing]
        if unknown:
            found |= matcher.ask_diffusers(pipeline, unknown)
        missing = [keys.name for keys, _ in unknown if not found[keys.name]]
        if not any(found.values()):
            raise ValueError(f"it matches no layer, with names such as {self._file.layers[0].name[:200]}")
        if missing:
            raise ValueError(f"the model has no layer {some_of(missing)}")
        return [(keys, found[keys.name]) for keys in self._file.layers if found[keys.name]]

    def _read(self, keys: LayerKeys) -> _Layer:
        tensors = {}
        for role, key in keys.keys.items():
            tensor = self._tensors.get_tensor(key)
            if not tensor.is_floating_point() and role != "alpha":
                raise ValueError(f"{key} holds {tensor.dtype}, not floating-point numbers")
            tensors[role] = tensor.to(torch.float32, copy=True)  # a trainer may overwrite the mapped file
            if not tensor.numel() or not tensors[role].isfinite().all():
                raise ValueError(f"{key} is empty, or holds NaN or infinity")
        try:
            alpha = float(tensors.pop("alpha")) if "alpha" in tensors else None
            weight, bias = build_updates(tensors, functools.partial(self._file.factor, keys, alpha))
        except KeyError as error:
            raise ValueError(f"{keys.name} lacks its {error.args[0]} tensor") from error
        except (ValueError, IndexError, RuntimeError) as error:
            raise ValueError(f"the tensors of {keys.name} do not go together: {one_line(error)}") from error
        layer = _Layer(keys.name, weight, bias, None if weight is None else _pop_magnitude(tensors, keys))
        if tensors or not layer.updates:
            raise ValueError(f"{keys.keys[next(iter(tensors), 'alpha')]} does not go with its layer's other tensors")
        return layer

    def _add(self, layer: _Layer, dests: list[Destination]) -> None:
        if layer.weight is not None:
            updates = self._split(layer.name, layer.weight, dests)
            if dests[0].component in self._held:
                for dest, change in zip(dests, _with_magnitude(layer, dests, updates), strict=True):
                    self._keep(layer.name, dest, dest.parameter, change)
        if layer.bias is not None:
            _check_outputs(f"the bias of {layer.name}", layer.bias, dests)
            for dest in dests:
                has_bias = adds_to_output(dest.module, "bias") or dest.module._parameters.get("bias") is not None
                if dest.parameter != "weight" or not has_bias:
                    if not layer.bias.is_zero():
                        raise ValueError(f"{layer.name} changes a bias, and the model has none there")
                elif dest.component in self._held:
                    update = layer.bias if dest.rows is None else layer.bias.take(dest.rows)
                    self._keep(layer.name, dest, "bias", Change(update))

    def _split(self, name: str, update: Update, dests: list[Destination]) -> list[Update]:
        """Validate an update's shape, and split it by rows among its destinations."""
        first = dests[0]
        inputs = math.prod(first.shape[1:])
        is_table = first.parameter != "weight" and first.rows is None  # original checkpoints may shape it differently
        if is_table and math.prod(update.shape) == math.prod(first.shape):
            return [update]
        widened = (type(self._modules[first.component]).__name__, first.path) in WIDENED_INPUTS
        if widened and isinstance(update, LowRank) and update.shape[1] < inputs:
            update = LowRank(update.up, torch.nn.functional.pad(update.down, (0, inputs - update.shape[1])))
        _check_outputs(name, update, dests)
        for dest in dests:
            if update.shape[1] != math.prod(dest.shape[1:]):
                raise ValueError(f"{name} has {update.shape[1]} inputs, and the model's layer has {inputs}")
        return [update if dest.rows is None else update.take(dest.rows) for dest in dests]

    def _keep(self, name: str, dest: Destination, parameter: str, change: Change) -> None:
        weight, root = dest.weight, self._modules[dest.component]
        is_plain = type(weight) is torch.nn.Parameter and weight.dtype in _COMPUTE_DTYPES
        if parameter != "bias" and not is_plain and not adds_to_output(dest.module, parameter):
            raise ValueError(f"{name} is quantized in the model, and is not a linear layer")
        dtypes = (each.dtype for each in (weight, *([] if weight.dtype in _COMPUTE_DTYPES else root.parameters())))
        change.to(weight.device, next(dtype for dtype in dtypes if dtype in _COMPUTE_DTYPES))
        if earlier := self._found.get((dest.module, parameter)):
            # Some files hold each layer under two names, for compatibility. Diffusers' name wins.
            if not _is_repeated(earlier[2].update, change.update):
                raise ValueError(f"{earlier[0]} and {name} are two different updates of one layer")
            if dest.renamed:
                return
        self._found[dest.module, parameter] = name, dest, change


def _pop_magnitude(tensors: dict[str, torch.Tensor], keys: LayerKeys) -> torch.Tensor | None:
    """Pop DoRA's magnitude, as a row if it has a value per input. In PEFT's files the shape does not say which."""
    if (magnitude := tensors.pop("peft_magnitude", None)) is None:
        return tensors.pop("magnitude", None)
    return magnitude.reshape(1, -1) if "embedding_down" in keys.keys else magnitude.flatten()


def _check_outputs(name: str, update: Update, dests: list[Destination]) -> None:
    outputs = sum(dest.shape[0] for dest in dests)
    if update.shape[0] != outputs or any(each.rows is not None and len(each.rows) != each.shape[0] for each in dests):
        raise ValueError(f"{name} has {update.shape[0]} outputs, and the model's layer has {outputs}")


def _is_repeated(first: Update, second: Update) -> bool:
    """Whether two updates are equal but for a factor, since often only one of the two has its alpha."""
    ours, theirs = (update.matrix().flatten().double() for update in (first, second))
    return bool(ours @ theirs >= 0.999 * ours.norm() * theirs.norm() and ours.any() == theirs.any())


def _with_magnitude(layer: _Layer, dests: list[Destination], updates: list[Update]) -> list[Change]:
    """Wrap updates as changes. For DoRA, add the gain that gives each output or input the file's magnitude as norm."""
    if (magnitude := layer.magnitude) is None:
        return [Change(update) for update in updates]
    axis = int(magnitude.dim() > 1 and magnitude.shape[0] == 1 and magnitude.numel() > 1)
    shape = (layer.outputs, *dests[0].shape[1:])
    if len(shape) < 2 or magnitude.numel() != shape[axis]:
        raise ValueError(f"{layer.name} has a DoRA magnitude of shape {tuple(magnitude.shape)} for weights of {shape}")
    squares = []
    for dest, update in zip(dests, updates, strict=True):
        weight = _dequantized(dest).to("cpu", torch.float32)
        updated = weight + update.matrix().reshape(weight.shape)
        squares.append(updated.transpose(0, axis).flatten(1).square().sum(1))
    changes = []
    for dest, update, own in zip(dests, updates, squares, strict=True):
        wanted = magnitude.flatten() if axis or dest.rows is None else magnitude.flatten()[dest.rows]
        norms = (torch.stack(squares).sum(0) if axis else own).sqrt()  # an input's norm spans all of a fused layer
        changes.append(Change(update, torch.where(norms > 0, wanted / norms - 1, 0), axis))
    return changes


def _dequantized(dest: Destination) -> torch.Tensor:
    weight: Any = dest.weight
    if type(weight).__module__.startswith("bitsandbytes"):
        from diffusers.quantizers.bitsandbytes import dequantize_bnb_weight

        weight = dequantize_bnb_weight(weight, getattr(dest.module, "state", None), torch.float32)
    elif type(weight) is not torch.nn.Parameter:
        weight = weight.dequantize()
    dense: torch.Tensor = weight.reshape(dest.shape)
    return dense
