"""Applies LoRAs to a module at run time, without changing the module's own weights.

A linear layer runs its own forward, which may be quantized, and the updates are added to its output. Any other
parameter, such as a convolution's kernel or a norm's weight, becomes a property that adds the updates on each read.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from impasto.models.lora.updates import Update, frozen

# The scale of each active LoRA, in the request's order. A compiled model gets tensors, as floats would be baked in.
Scales = dict[str, float | torch.Tensor]

_CHILD, _WRAPPED = "impasto_loras", "impasto_takes_loras"
_RECIPE = "impasto_subclass_of"  # of a subclass: its stock class, and the parameters that it changes


class Change(torch.nn.Module):
    """The change that one LoRA makes to one parameter at scale 1.

    DoRA also multiplies the updated weight by `1 + gain`, which has a value for each output (axis 0) or input (axis 1).
    """

    def __init__(self, update: Update, gain: torch.Tensor | None = None, axis: int = 0) -> None:
        super().__init__()
        self.update, self.axis = update, axis
        self.gain = None if gain is None else frozen(gain)

    def of_parameter(self, weight: torch.Tensor) -> torch.Tensor:
        """Return the term to add to the parameter."""
        difference = self.update.matrix().reshape(weight.shape)
        if self.gain is None:
            return difference
        gain = self.gain.reshape([-1 if axis == self.axis else 1 for axis in range(weight.dim())])
        return difference + (weight + difference) * gain

    def of_output(
        self, inputs: torch.Tensor, output: torch.Tensor, base: Callable[..., torch.Tensor], bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Return the term to add to a linear layer's `output`, which its own forward `base` made from `inputs`."""
        dtype = next(self.update.parameters()).dtype
        if self.gain is not None and self.axis == 1:
            extra = (inputs * self.gain).to(inputs.dtype)
            added = self.update.forward((inputs + extra).to(dtype)) + base(extra)
            return added if bias is None else added - bias
        added = self.update.forward(inputs.to(dtype))
        if self.gain is None:
            return added
        return added + (added + (output if bias is None else output - bias)) * self.gain


class _Changes(torch.nn.ModuleDict):
    """The changes to a module's parameters. As a child of that module, it is moved and offloaded with it."""

    def __init__(self, scales: Scales) -> None:
        super().__init__()
        self.scales = scales

    def active(self, parameter: str) -> list[tuple[Any, float | torch.Tensor]]:
        keys = [(f"{lora}:{parameter}", scale) for lora, scale in self.scales.items()]
        return [(self[key], scale) for key, scale in keys if key in self]


def adds_to_output(module: torch.nn.Module, parameter: str) -> bool:
    """Whether a change to this parameter is applied to the module's output, and not to the parameter itself."""
    # torch's MultiheadAttention never calls its output projection, and reads the weight instead.
    is_called = isinstance(module, torch.nn.Linear) and not isinstance(module, NonDynamicallyQuantizableLinear)
    return is_called and parameter in ("weight", "bias")


def wrap_forward(layer: torch.nn.Module) -> None:
    """Prepare a linear layer for LoRAs. A wrapper that changes the layer's input or output must come after this."""
    if not vars(layer).get(_WRAPPED):
        # Replacing `forward` puts the wrapper inside offload's hooks, and makes compiled graphs guard on it.
        layer.forward = functools.partial(_linear_forward, layer, layer.forward)
        setattr(layer, _WRAPPED, True)


def forwards_without_loras(modules: Iterable[torch.nn.Module]) -> list[Callable[..., object]]:
    """Return each module's `forward` without the LoRA wrapper, so that callers can detect other wrappers."""
    forwards = (module.forward for module in modules)
    return [f.args[1] if type(f) is functools.partial and f.func is _linear_forward else f for f in forwards]


def attach(module: Any, parameter: str, lora: str, change: Change, scales: Scales) -> None:
    """Make the module apply `change` to `parameter` whenever `scales` has an entry for `lora`."""
    if _CHILD not in module._modules:
        module.add_module(_CHILD, _Changes(scales))
    if adds_to_output(module, parameter):
        wrap_forward(module)
    elif not isinstance(getattr(type(module), parameter, None), property):
        module.__class__ = _with_changed_parameter(module.__class__, parameter)
    module._modules[_CHILD][f"{lora}:{parameter}"] = change


def attached(module: Any, parameter: str, lora: str) -> Change:
    change: Change = module._modules[_CHILD][f"{lora}:{parameter}"]
    return change


def detach(module: Any, parameter: str, lora: str) -> None:
    del module._modules[_CHILD][f"{lora}:{parameter}"]


def _linear_forward(layer: Any, base: Callable[..., torch.Tensor], inputs: torch.Tensor, *args: object) -> torch.Tensor:
    output = plain = base(inputs, *args)
    if (changes := layer._modules.get(_CHILD)) is None:
        return output
    for change, scale in changes.active("weight"):
        output = output + (change.of_output(inputs, plain, base, layer.bias) * scale).to(plain.dtype)
    for change, scale in changes.active("bias"):
        output = output + (change.update.matrix().flatten() * scale).to(plain.dtype)
    return output


@functools.cache
def _with_changed_parameter(stock: type, parameter: str) -> type:
    """Return a subclass whose `parameter` includes the LoRAs. It keeps its name, which pipelines and dynamo check."""

    def read(module: Any) -> torch.Tensor:
        weight: torch.Tensor = module._parameters[parameter]
        changed = weight
        for change, scale in module._modules[_CHILD].active(parameter):
            changed = changed + (change.of_parameter(weight) * scale).to(weight.dtype)
        return changed

    def reduce(module: Any, protocol: int) -> object:  # pickle cannot find the subclass by its name
        return _new_module, recipe, module.__getstate__()

    recipe = (*getattr(stock, _RECIPE, (stock,)), parameter)
    members = {parameter: property(read), _RECIPE: recipe, "__reduce_ex__": reduce, "__module__": stock.__module__}
    return type(stock.__name__, (stock,), members)


def _new_module(stock: type, *parameters: str) -> object:
    return object.__new__(functools.reduce(_with_changed_parameter, parameters, stock))
