"""CPU offload and sleep: keeping weights in host memory, with a copy in VRAM only while they are used.

Diffusers' own offload is all components or none, expects them in the order of one request, and is undone and redone
by every LoRA load. Here a module's own call uploads it, so any order of calls works. Weights never change, so the
host keeps its copy and nothing is copied back.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from accelerate.hooks import ModelHook
from accelerate.utils import send_to_device

from impasto.errors import RequestError
from impasto.models.components import Role, role_of
from impasto.models.memory.host import pin
from impasto.options import OFFLOAD_FIELDS, ModelOptions
from impasto.utils.blocks import all_blocks
from impasto.utils.tensors import Args, Kwargs

FLAGS: dict[Role, str] = {
    "text encoder": "text_encoder_cpu_offload",
    "image encoder": "image_encoder_cpu_offload",
    "denoiser": "dit_cpu_offload",
    "VAE": "vae_cpu_offload",
}
LAYERWISE = "dit_layerwise_offload"
LAYERWISE_FLAGS: dict[Role, str] = {"denoiser": LAYERWISE, "text encoder": "text_encoder_layerwise_offload"}
BLOCKS_ON_DEVICE = 2  # in layerwise offload: the running block and the prefetched one

_Copies = dict[int, tuple[torch.Tensor, torch.Tensor]]  # (host weight, device copy), by the host weight's id


def offload_role(name: str, component_class: type | None) -> Role | None:
    """Return the role whose flags apply to a component. A prompt-rewriting language model counts as a text encoder."""
    return role_of(name, component_class) or ("text encoder" if hasattr(component_class, "generate") else None)


def offloads(options: ModelOptions, role: Role | None) -> bool:
    """Whether components of this role are on the device only while they work."""
    return role is not None and bool(getattr(options, FLAGS[role]))


def streams(options: ModelOptions, role: Role | None) -> bool:
    """Whether the blocks of this role's components go to the device one by one."""
    return role in LAYERWISE_FLAGS and bool(getattr(options, LAYERWISE_FLAGS[role]))


def streams_controlnet(options: ModelOptions, name: str) -> bool:
    """Whether a component is an attached ControlNet whose blocks go to the device one by one, among the denoiser's."""
    return name == "controlnet" and bool(options.controlnet_path) and streams(options, "denoiser")


def needs_upload(module: torch.nn.Module) -> bool:
    """Whether calling the module now would first copy it to the device, in place of another component."""
    hook = getattr(module, "_hf_hook", None)
    return isinstance(hook, _Hook) and hook.weights is not None and not hook.weights.on_device


class Offload:
    """Places components on the device. An offloaded one stays there from its call until another one is called."""

    def __init__(self, modules: Mapping[str, torch.nn.Module], options: ModelOptions, device: torch.device) -> None:
        self._device = device
        self._resident: _Weights | None = None
        # A text encoder runs once for each prompt, which is not worth a second copy of it in pinned memory.
        self._streamers = {role: _BlockStreamer(device, pins=role == "denoiser") for role in LAYERWISE_FLAGS}
        self._active = any(getattr(options, field) for field in OFFLOAD_FIELDS)
        for name, module in modules.items():
            role = offload_role(name, type(module))
            weights = None
            if role and (streams(options, role) or offloads(options, role)):
                weights = self._offload(name, module, role, options)
            elif streams_controlnet(options, name):
                self._stream(module, list(dict.fromkeys(all_blocks(module))), "denoiser").move()
            else:
                module.to(device)
            if self._active:
                self._add_hooks(module, role, weights)

    def declare_device(self, modules: Iterable[torch.nn.Module]) -> None:
        """Tell placeholder components the execution device, since a pipeline may ask any component for it."""
        for module in modules if self._active else ():
            self._add_hooks(module, None, None)

    def release(self) -> None:
        """Free the device's copies of all offloaded weights."""
        for streamer in self._streamers.values():
            streamer.release()
        if self._resident is not None:
            self._resident.release()
            self._resident = None

    def _offload(self, name: str, module: torch.nn.Module, role: Role, options: ModelOptions) -> "_Weights | None":
        """Set up a component's offload. Return the weights that each call must upload, besides streamed blocks."""
        layerwise = streams(options, role)
        if any(type(weight).__module__.startswith("bitsandbytes") for weight in module.parameters()):
            raise not_offloadable(name, (LAYERWISE_FLAGS if layerwise else FLAGS)[role])
        weights = self._stream(module, streamed_blocks(name, module, role) if layerwise else [], role)
        if role != "denoiser":  # some pipelines send their inputs to `encoder.device`, which is the host
            module.register_forward_pre_hook(lambda _, *inputs: send_to_device(inputs, self._device), with_kwargs=True)
        if offloads(options, role):
            return weights
        weights.move()
        return None

    def _stream(self, module: torch.nn.Module, blocks: list[torch.nn.Module], role: Role) -> "_Weights":
        """Stream these blocks of a module, and return the rest of its weights."""
        for block in blocks:
            self._streamers[role].add(block)
        return _Weights(module, self._device, without=blocks)

    def _add_hooks(self, module: torch.nn.Module, role: Role | None, weights: "_Weights | None") -> None:
        # A helper with no role, such as a ControlNet, runs beside the denoiser and must not evict it.
        enter = functools.partial(self._enter, role, weights) if role else lambda *_: None
        vars(module)["_hf_hook"] = _Hook(self._device, enter, weights)
        # Pipelines also call the submodules of encoders and VAEs directly.
        for part in module.modules() if weights and role != "denoiser" else [module]:
            part.register_forward_pre_hook(enter, prepend=True)

    def _enter(self, role: Role, weights: "_Weights | None", *_: object) -> None:
        for other, streamer in self._streamers.items():
            if other != role:
                streamer.release()
        if weights is not self._resident:
            self.release()
            if weights is not None:
                weights.upload()
                self._resident = weights


class Sleep:
    """A sleeping model's state. Creating it moves the weights to host memory, and `wake` moves them back."""

    def __init__(self, modules: Collection[torch.nn.Module], device: torch.device) -> None:
        self._device = device
        layers = [layer for root in modules for layer in root.modules()]
        for layer in layers:
            _reset_bitsandbytes_state(layer)
        tables: list[Any] = [table for layer in layers for table in (layer._parameters, layer._buffers)]
        self._slots = [(t, name) for t in tables for name in t if t[name] is not None and not t[name].is_cpu]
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
        tied = defaultdict(list)
        for table, name in self._slots:
            tied[id(table[name])].append((table, name))
        for slots in tied.values():
            old = slots[0][0][slots[0][1]]
            if old.device == device:
                continue
            new = _copy(old, device) if isinstance(old, torch.nn.Parameter) else old.to(device)
            for table, name in slots:
                table[name] = new


class _Hook(ModelHook):  # type: ignore[misc]
    """The accelerate hook from which pipelines read the execution device, and which a VAE calls before it runs."""

    def __init__(self, device: torch.device, enter: Callable[[], None], weights: "_Weights | None") -> None:
        self.execution_device = device
        self.weights = weights
        self._enter = enter

    def pre_forward(self, module: torch.nn.Module, *args: object, **kwargs: object) -> tuple[Args, Kwargs]:
        self._enter()
        return args, kwargs


class _BlockStreamer:
    """Layerwise offload: uploads each block for its call, and prefetches the block that followed it last time.

    On a GPU the copies run on a second stream, and the host waits for neither. Torch reuses a stream's memory only
    for that stream, and each round of copies first waits for the queued compute. So memory is overwritten only after
    its last reader, and is reused however far the host runs ahead.
    """

    def __init__(self, device: torch.device, pins: bool) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self._pins = pins and device.type == "cuda"
        self._next: dict[_Weights, _Weights] = {}
        self._last: _Weights | None = None
        self._prefetched: dict[_Weights, _Copies] = {}  # holds at most one block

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
        if following := self._next.get(block):  # the same block, while the block cache skips all the others
            self._prefetched = {following: copies if following is block else self._start_copying(following)}
        block.upload(copies)

    def _leave(self, block: "_Weights", output: object) -> None:
        block.release()
        if output is None:  # the block raised, perhaps for lack of VRAM
            self.release()

    def _start_copying(self, block: "_Weights") -> _Copies:
        if self._stream is None:
            return block.copies()
        self._pin(block)  # a LoRA may have added weights since `add`
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            return block.copies(non_blocking=True)

    def _pin(self, block: "_Weights") -> None:
        self._pins = self._pins and pin(block.parameters(), self._device)


class _Weights:
    """The parameters of a module and its children. They are looked up at each upload, since LoRAs change them."""

    def __init__(self, root: torch.nn.Module, device: torch.device, without: Collection[torch.nn.Module] = ()) -> None:
        self._root = root
        self._device = device
        self._without = set(without)
        self._replaced: list[tuple[Any, str, torch.Tensor]] = []  # the host's parameters, while their copies are in use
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
            with torch.inference_mode(False), torch.no_grad():  # the next run may not be in inference mode
                for module in dict.fromkeys(self._modules(self._root)):
                    for name, host in module._parameters.items():
                        if host is not None:
                            if id(host) not in copies:
                                copies[id(host)] = _copy(host, self._device)
                            self._replaced.append((module, name, host))
                            module._parameters[name] = copies[id(host)]
                    for name, buffer in module._buffers.items():  # buffers are small, so they stay on the device
                        if buffer is not None:
                            module._buffers[name] = buffer.to(self._device)
        except BaseException:
            self.release()
            raise
        self.on_device = True

    def release(self) -> None:
        for module, name, host in self._replaced:
            if (dtype := module._parameters[name].dtype) != host.dtype:  # some pipelines cast their VAE
                host.data = host.data.to(dtype)
            module._parameters[name] = host
        self._replaced.clear()
        self.on_device = False

    def move(self) -> None:
        """Upload the weights permanently, and drop the host's copy."""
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


def streamed_blocks(name: str, module: torch.nn.Module, role: Role) -> list[torch.nn.Module]:
    if not (layers := list(dict.fromkeys(all_blocks(module)))):
        raise RequestError(f"the {name} has no list of blocks; use {FLAGS[role]}", LAYERWISE_FLAGS[role])
    return layers


def not_offloadable(name: str, field: str) -> RequestError:
    return RequestError(f"the {name} is quantized by bitsandbytes, which holds it on the GPU; drop it", field)


def _reset_bitsandbytes_state(layer: Any) -> None:
    """An 8-bit layer's first call moves its values and scales from the weight to `state`. This moves them back."""
    state = vars(layer).get("state")
    if type(state).__module__.startswith("bitsandbytes") and state is not None and state.CB is not None:
        layer.weight.CB, layer.weight.SCB = state.CB, state.SCB
        state.CB = state.SCB = state.idx = state.subB = None
