"""Keeping weights in host memory, with a copy on the device only while they compute.

Diffusers' own offload is all components or none, expects them in the order of one request, and is undone and redone
by every LoRA load. Here a module's own call uploads it, so any order of calls is right. Weights never change, so the
host keeps its copy and nothing is copied back.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from accelerate.hooks import ModelHook
from accelerate.utils import send_to_device

from impasto.errors import RequestError
from impasto.models.components import Role, role_of
from impasto.models.memory.pinned import pin
from impasto.options import OFFLOAD_FIELDS, ModelOptions
from impasto.utils.blocks import all_blocks

FLAGS: dict[Role, str] = {
    "text encoder": "text_encoder_cpu_offload",
    "image encoder": "image_encoder_cpu_offload",
    "denoiser": "dit_cpu_offload",
    "VAE": "vae_cpu_offload",
}
LAYERWISE = "dit_layerwise_offload"
LAYERWISE_FLAGS: dict[Role, str] = {"denoiser": LAYERWISE, "text encoder": "text_encoder_layerwise_offload"}
BLOCKS_ON_DEVICE = 2  # the one that computes, and the next

_Copies = dict[int, tuple[torch.Tensor, torch.Tensor]]  # a host's weight and the device's, by the id of the first


def offload_role(name: str, part_class: Any) -> Role | None:
    """The role whose flags apply to a component. A language model that rewrites prompts goes with the text encoders."""
    return role_of(name, part_class) or ("text encoder" if hasattr(part_class, "generate") else None)


def offloads(options: ModelOptions, role: Role | None) -> bool:
    """Whether components of this role are on the device only while they work."""
    return role is not None and bool(getattr(options, FLAGS[role]))


def streams(options: ModelOptions, role: Role | None) -> bool:
    """Whether the blocks of this role's components go to the device one by one."""
    return role in LAYERWISE_FLAGS and bool(getattr(options, LAYERWISE_FLAGS[role]))


def needs_upload(module: Any) -> bool:
    """Whether calling the module now would first copy it to the device, in place of another component."""
    hook = getattr(module, "_hf_hook", None)
    return isinstance(hook, _Hook) and hook.weights is not None and not hook.weights.on_device


class Offload:
    """Puts components on the device. An offloaded one stays from its call until another component is called."""

    def __init__(self, modules: dict[str, Any], options: ModelOptions, device: torch.device) -> None:
        self._device = device
        self._resident: _Weights | None = None
        # A text encoder runs once for each prompt, which is not worth a second copy of it in locked memory.
        self._streamers = {role: _BlockStreamer(device, pins=role == "denoiser") for role in LAYERWISE_FLAGS}
        self._active = any(getattr(options, field) for field in OFFLOAD_FIELDS)
        for name, module in modules.items():
            role = offload_role(name, type(module))
            weights = None
            if role and (streams(options, role) or offloads(options, role)):
                weights = self._offload(name, module, role, options)
            else:
                module.to(device)
            if self._active:
                self._add_hooks(module, role, weights)

    def declare_device(self, modules: Iterable[Any]) -> None:
        """Mark components whose weights another process holds, since a pipeline may ask any where to compute."""
        for module in modules if self._active else ():
            self._add_hooks(module, None, None)

    def release(self) -> None:
        """Leave every offloaded weight on the host alone."""
        for streamer in self._streamers.values():
            streamer.release()
        if self._resident is not None:
            self._resident.release()
            self._resident = None

    def _offload(self, name: str, module: Any, role: Role, options: ModelOptions) -> "_Weights | None":
        """Returns the weights that each call must upload, if there are any besides streamed blocks."""
        layerwise = streams(options, role)
        _refuse_immovable(name, module, (LAYERWISE_FLAGS if layerwise else FLAGS)[role])
        layers = streamed_layers(name, module, role) if layerwise else []
        for layer in layers:
            self._streamers[role].add(layer)
        weights = _Weights(module, self._device, without=layers)
        if role != "denoiser":  # some pipelines send their inputs to `encoder.device`, which is the host
            module.register_forward_pre_hook(lambda _, *inputs: send_to_device(inputs, self._device), with_kwargs=True)
        if offloads(options, role):
            return weights
        weights.move()
        return None

    def _add_hooks(self, module: Any, role: Role | None, weights: "_Weights | None") -> None:
        # A helper with no role, such as a ControlNet, runs beside the denoiser and must not evict it.
        enter = functools.partial(self._enter, role, weights) if role else lambda *_: None
        module._hf_hook = _Hook(self._device, enter, weights)
        # Pipelines call the insides of encoders and VAEs too.
        for part in module.modules() if weights and role != "denoiser" else [module]:
            part.register_forward_pre_hook(enter, prepend=True)

    def _enter(self, role: Role, weights: "_Weights | None", *_: Any) -> None:
        for other, streamer in self._streamers.items():
            if other != role:
                streamer.release()
        if weights is not self._resident:
            self.release()
            if weights is not None:
                weights.upload()
                self._resident = weights


class Sleep:
    """Moves modules' weights from the device to host memory, and remembers which to move back."""

    def __init__(self, modules: Collection[torch.nn.Module], device: torch.device) -> None:
        self._device = device
        layers = [layer for root in modules for layer in root.modules()]
        for layer in layers:
            _reset_bitsandbytes_state(layer)
        tables: list[Any] = [table for layer in layers for table in (layer._parameters, layer._buffers)]
        self._places = [(t, name) for t in tables for name in t if t[name] is not None and not t[name].is_cpu]
        self._move_all(torch.device("cpu"), back=device)

    def wake(self) -> None:
        self._move_all(self._device, back=torch.device("cpu"))

    def _move_all(self, device: torch.device, back: torch.device) -> None:
        try:
            self._move(device)
        except BaseException:
            self._move(back)
            raise

    def _move(self, device: torch.device) -> None:
        ties = defaultdict(list)
        for table, name in self._places:
            ties[id(table[name])].append((table, name))
        for places in ties.values():
            old = places[0][0][places[0][1]]
            if old.device == device:
                continue
            new = _copy(old, device) if isinstance(old, torch.nn.Parameter) else old.to(device)
            for table, name in places:
                table[name] = new


class _Hook(ModelHook):  # type: ignore[misc]
    """Where pipelines look for the device to compute on, and what a VAE calls before it encodes or decodes."""

    def __init__(self, device: torch.device, enter: Callable[[], None], weights: "_Weights | None") -> None:
        self.execution_device = device
        self.weights = weights
        self._enter = enter

    def pre_forward(self, module: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._enter()
        return args, kwargs


class _BlockStreamer:
    """Uploads each block's weights for one call, and meanwhile prefetches the block that followed it last time.

    On a GPU the copies are made on a second stream, and the host waits for neither. Torch gives memory that a stream
    allocated to that stream alone, and each round of copies first waits for the computing that is queued. So memory
    is overwritten only after its last reader, and is reused however far the host runs ahead.
    """

    def __init__(self, device: torch.device, pins: bool) -> None:
        self._device = device
        self._stream: Any = None
        self._pins = pins and device.type == "cuda"
        self._next: dict[_Weights, _Weights] = {}
        self._last: _Weights | None = None
        self._prefetched: dict[_Weights, _Copies] = {}  # of one block at most

    def add(self, layer: torch.nn.Module) -> None:
        if self._device.type == "cuda" and self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
        block = _Weights(layer, self._device)
        self._pin(block)
        layer.register_forward_pre_hook(lambda *_: self._enter(block), prepend=True)
        layer.register_forward_hook(lambda _, __, output: self._leave(block, output), always_call=True)

    def release(self) -> None:
        self._prefetched = {}

    def _enter(self, block: "_Weights") -> None:
        if self._last is not None:
            self._next[self._last] = block
        self._last = block
        copies = self._prefetched.get(block)
        self.release()  # first, so that a wrong prefetch takes no memory beside the right block
        if copies is None:
            copies = self._start_copying(block)
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        if following := self._next.get(block):  # itself, while the block cache skips all the others
            self._prefetched = {following: copies if following is block else self._start_copying(following)}
        block.upload(copies)

    def _leave(self, block: "_Weights", output: Any) -> None:
        block.release()
        if output is None:  # it failed, perhaps for want of memory
            self.release()

    def _start_copying(self, block: "_Weights") -> _Copies:
        if self._stream is None:
            return block.copies()
        self._pin(block)  # a LoRA may have come since
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            return block.copies(non_blocking=True)

    def _pin(self, block: "_Weights") -> None:
        self._pins = self._pins and pin(block.parameters(), self._device)


class _Weights:
    """The parameters under a module. They are looked up at each upload, since LoRAs come and go."""

    def __init__(self, root: torch.nn.Module, device: torch.device, without: Collection[torch.nn.Module] = ()) -> None:
        self._root = root
        self._device = device
        self._without = set(without)
        self._replaced: list[tuple[Any, str, torch.Tensor]] = []  # the host's parameters, while copies stand in
        self.on_device = False

    def parameters(self) -> list[torch.Tensor]:
        found = (weight for module in self._modules(self._root) for weight in module._parameters.values())
        return list({id(weight): weight for weight in found if weight is not None}.values())

    def copies(self, non_blocking: bool = False) -> _Copies:
        with torch.inference_mode(False), torch.no_grad():
            return {id(host): (host, _copy(host, self._device, non_blocking)) for host in self.parameters()}

    def upload(self, ready: _Copies | None = None) -> None:
        copies = {key: copy for key, (_, copy) in (ready or {}).items()}  # tied weights stay tied
        try:
            with torch.inference_mode(False), torch.no_grad():  # the next run may be in another mode
                for module in dict.fromkeys(self._modules(self._root)):
                    for name, host in module._parameters.items():
                        if host is not None:
                            if id(host) not in copies:
                                copies[id(host)] = _copy(host, self._device)
                            self._replaced.append((module, name, host))
                            module._parameters[name] = copies[id(host)]
                    for name, buffer in module._buffers.items():  # small, so they stay
                        if buffer is not None:
                            module._buffers[name] = buffer.to(self._device)
        except BaseException:
            self.release()
            raise
        self.on_device = True

    def release(self) -> None:
        for module, name, host in self._replaced:
            if (dtype := module._parameters[name].dtype) != host.dtype:  # some pipelines cast their VAE to and fro
                host.data = host.data.to(dtype)
            module._parameters[name] = host
        self._replaced.clear()
        self.on_device = False

    def move(self) -> None:
        """Upload the weights for good, and drop the host's copy."""
        self.upload()
        self._replaced.clear()

    def _modules(self, module: torch.nn.Module) -> Iterator[Any]:
        if module not in self._without:
            yield module
            for child in module.children():
                yield from self._modules(child)


def _copy(weight: torch.Tensor, device: torch.device, non_blocking: bool = False) -> torch.Tensor:
    copy = _copy_tensor(weight, device, non_blocking)
    return copy if isinstance(copy, torch.nn.Parameter) else torch.nn.Parameter(copy, requires_grad=False)


def _copy_tensor(tensor: Any, device: torch.device, non_blocking: bool) -> torch.Tensor:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantized weight, whose own `to` may ignore non_blocking
        names, context = tensor.__tensor_flatten__()
        inner = {name: _copy_tensor(getattr(tensor, name), device, non_blocking) for name in names}
        copy: torch.Tensor = type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
    elif tensor.device == device:  # a real copy on a CPU too, so that every device takes the same path
        copy = tensor.clone()
    else:
        copy = tensor.to(device, non_blocking=non_blocking)
    return copy


def streamed_layers(name: str, module: torch.nn.Module, role: Role) -> list[torch.nn.Module]:
    if not (layers := list(dict.fromkeys(all_blocks(module)))):
        raise RequestError(f"the {name} has no list of blocks; use {FLAGS[role]}", LAYERWISE_FLAGS[role])
    return layers


def _refuse_immovable(name: str, module: torch.nn.Module, field: str) -> None:
    if any(type(weight).__module__.startswith("bitsandbytes") for weight in module.parameters()):
        raise immovable(name, field)


def immovable(name: str, field: str) -> RequestError:
    return RequestError(f"the {name} is quantized by bitsandbytes, which holds it on the GPU; drop it", field)


def _reset_bitsandbytes_state(layer: Any) -> None:
    """An 8-bit layer's first call moves its values and scales from the weight to `state`. This moves them back."""
    state = vars(layer).get("state")
    if type(state).__module__.startswith("bitsandbytes") and state is not None and state.CB is not None:
        layer.weight.CB, layer.weight.SCB = state.CB, state.SCB
        state.CB = state.SCB = state.idx = state.subB = None
