"""Makes a module compute with LoRAs while its own weights stay as they are.

A linear layer runs its own forward, which may be quantized, and the updates are added to its output. Any other
parameter, such as a convolution's kernel or a norm's weight, is added to each time that it is read.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from impasto.models.lora.updates import Update, frozen

# The LoRAs that are switched on, in the request's order. A compiled model has tensors, as a number would be a constant.
Scales = dict[str, float | torch.Tensor]

_CHILD, _WRAPPED = "impasto_loras", "impasto_takes_loras"


class Change(torch.nn.Module):
    """What one LoRA adds to one parameter at scale 1.

    DoRA also multiplies the updated weight by `1 + gain`, which has a value for each output (axis 0) or input (axis 1).
    """

    def __init__(self, update: Update, gain: torch.Tensor | None = None, axis: int = 0) -> None:
        super().__init__()
        self.update, self.axis = update, axis
        self.gain = None if gain is None else frozen(gain)

    def of_parameter(self, weight: torch.Tensor) -> torch.Tensor:
        difference = self.update.matrix().reshape(weight.shape)
        if self.gain is None:
            return difference
        gain = self.gain.reshape([-1 if axis == self.axis else 1 for axis in range(weight.dim())])
        return difference + (weight + difference) * gain

    def of_output(
        self, inputs: torch.Tensor, output: torch.Tensor, base: Callable[..., torch.Tensor], bias: torch.Tensor | None
    ) -> torch.Tensor:
        """`output` is what `base`, the layer's own forward, made of the inputs."""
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
    """The changes to a module's own parameters. It is a child of the module, so it goes wherever that goes."""

    def __init__(self, scales: Scales) -> None:
        super().__init__()
        self.scales = scales

    def active(self, parameter: str) -> list[tuple[Any, float | torch.Tensor]]:
        keys = [(f"{lora}:{parameter}", scale) for lora, scale in self.scales.items()]
        return [(self[key], scale) for key, scale in keys if key in self]


def adds_to_output(module: torch.nn.Module, parameter: str) -> bool:
    # torch's MultiheadAttention never calls its output projection, and reads the weight instead.
    is_called = isinstance(module, torch.nn.Linear) and not isinstance(module, NonDynamicallyQuantizableLinear)
    return is_called and parameter in ("weight", "bias")


def wrap_forward(layer: Any) -> None:
    """Prepare a linear layer for LoRAs. A wrapper that changes the layer's input or output must come after this."""
    if not vars(layer).get(_WRAPPED):
        # In place of `forward`, so that it lies inside offload's hooks and a compiled graph is guarded on it.
        layer.forward = functools.partial(_linear_forward, layer, layer.forward)
        setattr(layer, _WRAPPED, True)


def forwards_without_loras(modules: Iterable[Any]) -> list[Any]:
    """Each module's `forward`, as it was before any LoRA came. It changes only if something else hooks the module."""
    forwards = (module.forward for module in modules)
    return [f.args[1] if type(f) is functools.partial and f.func is _linear_forward else f for f in forwards]


def attach(module: Any, parameter: str, lora: str, change: Change, scales: Scales) -> None:
    """From now on the module applies `change` whenever `scales` has an entry for `lora`."""
    if _CHILD not in module._modules:
        module.add_module(_CHILD, _Changes(scales))
    if adds_to_output(module, parameter):
        wrap_forward(module)
    elif not isinstance(getattr(type(module), parameter, None), property):
        module.__class__ = _with_changed_parameter(module.__class__, parameter)
    module._modules[_CHILD][f"{lora}:{parameter}"] = change


def detach(module: Any, parameter: str, lora: str) -> None:
    del module._modules[_CHILD][f"{lora}:{parameter}"]


def _linear_forward(layer: Any, base: Callable[..., torch.Tensor], inputs: torch.Tensor, *args: Any) -> torch.Tensor:
    output = plain = base(inputs, *args)
    if (changes := layer._modules.get(_CHILD)) is None:
        return output
    for change, scale in changes.active("weight"):
        output = output + (change.of_output(inputs, plain, base, layer.bias) * scale).to(plain.dtype)
    for change, scale in changes.active("bias"):
        output = output + (change.update.matrix().flatten() * scale).to(plain.dtype)
    return output


@functools.cache
def _with_changed_parameter(stock: Any, parameter: str) -> type:
    """A subclass under the same name, since pipelines and the compiler check types and names."""

    def read(module: Any) -> torch.Tensor:
        weight: torch.Tensor = module._parameters[parameter]
        changed = weight
        for change, scale in module._modules[_CHILD].active(parameter):
            changed = changed + (change.of_parameter(weight) * scale).to(weight.dtype)
        return changed

    return type(stock.__name__, (stock,), {parameter: property(read), "__module__": stock.__module__})
