"""Copies of modules that share the originals' storage, so that changing a copy's layers leaves the original alone."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from accelerate.hooks import CpuOffload
from diffusers.configuration_utils import FrozenDict
from torch._dynamo.eval_frame import OptimizedModule
from torch.nn import Module, Parameter
from transformers import PretrainedConfig

_HOOK_ATTRIBUTES = ("_hf_hook", "_old_forward", "_diffusers_hook")


class Copier:
    """Copies modules with their layers, attention processors and settings. What is tied stays tied.

    A copy has no hooks of accelerate or diffusers, so check `wrapper_of` first. It is compiled as its original is.
    """

    def __init__(self, on_meta: bool = False, with_configs: bool = False) -> None:
        """`with_configs` copies those too, for diffusers' loaders of attachments, which write into them."""
        self._on_meta, self._with_configs = on_meta, with_configs or on_meta
        self._copies: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Module):
            return self._module(value)
        if isinstance(value, torch.Tensor):
            return self._copies.setdefault(id(value), self._tensor(value))
        if self._with_configs and isinstance(value, FrozenDict | PretrainedConfig):
            return self._copies.setdefault(id(value), copy.deepcopy(value))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, self(item)) for key, item in value.items())
        if type(value) in (list, tuple, set):
            return type(value)(map(self, value))
        return MethodType(value.__func__, self(value.__self__)) if _is_module_method(value) else value

    def _module(self, module: Module) -> Module:
        original, compile_as_given = unwrapped(module), _compiler_of(module)
        made: Module = object.__new__(type(original))
        self._copies[id(module)] = self._copies[id(original)] = made
        members = _own_members(original)
        vars(made).update({name: self(value) for name, value in members.items()})
        if hasattr(processor := members.get("processor"), "__dict__"):
            own = vars(made)["processor"] = copy.copy(processor)
            vars(own).update(self(vars(processor)))
        if compile_as_given and not self._on_meta:
            made._compiled_call_impl = compile_as_given(made._call_impl)
        return made

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_opaque(tensor):
            return tensor
        with torch.inference_mode(tensor.is_inference()):
            data = torch.empty_like(tensor, device="meta") if self._on_meta and is_plain(tensor) else tensor.detach()
            return Parameter(data, tensor.requires_grad) if isinstance(tensor, Parameter) else data


def unwrapped(component: Any) -> Any:
    """Return the module inside the result of `torch.compile`, or else the component itself."""
    return component._orig_mod if isinstance(component, OptimizedModule) else component


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, Parameter)


def is_opaque(tensor: torch.Tensor) -> bool:
    """Whether this is a quantized weight with state of its own, such as bitsandbytes', which a copy must share."""
    return not (is_plain(tensor) or hasattr(tensor, "__tensor_flatten__"))


def model_offload_hook(component: Module) -> CpuOffload | None:
    """Return the hook that `enable_model_cpu_offload` has put on a component, if any."""
    hook = getattr(component, "_hf_hook", None)
    return hook if type(hook) is CpuOffload else None


def diffusers_hooks(layer: Module) -> list[Any]:
    registry = vars(layer).get("_diffusers_hook")
    return list(registry.hooks.values()) if registry else []


def wrapper_of(component: Module) -> str | None:
    """Describe what ties a component's calls to its own layers, so that a copy would not do the same."""
    for layer in component.modules():
        if isinstance(layer, OptimizedModule):
            continue
        if "_hf_hook" in vars(layer) and not (layer is unwrapped(component) and model_offload_hook(layer)):
            return "accelerate's hooks"
        if hooks := diffusers_hooks(layer):
            return f"a {type(hooks[0]).__name__}"
        if vars(layer).get("_compiled_call_impl") and not _compiler_of(layer):
            return "a compiled call"
        for name, value in _own_members(layer).items():
            is_method = callable(value) and inspect.isfunction(getattr(type(layer), name, None))
            if is_method and not _is_module_method(value):
                return f"a replaced {name}"
    return None


def _own_members(module: Module) -> dict[str, Any]:
    """Return a module's attributes as they were before it was hooked or compiled."""
    members = dict(vars(module))
    if "forward" in members and "_old_forward" in members:
        members["forward"] = members["_old_forward"]
    if members.get("forward") == MethodType(type(module).forward, module):  # what removing a hook leaves
        del members["forward"]
    return {name: value for name, value in members.items() if name not in (*_HOOK_ATTRIBUTES, "_compiled_call_impl")}


def _is_module_method(value: object) -> bool:
    return isinstance(value, MethodType) and isinstance(value.__self__, Module)


def _compiler_of(module: Module) -> Callable[..., Any] | None:
    """Return the decorator, with the user's settings, that `torch.compile` or `Module.compile` has applied."""
    if isinstance(module, OptimizedModule):
        return module.dynamo_ctx
    if not inspect.isfunction(call := vars(module).get("_compiled_call_impl")):
        return None
    context = inspect.getclosurevars(call).nonlocals.get("self")
    return context if isinstance(context, torch._dynamo.eval_frame.OptimizeContext) else None
