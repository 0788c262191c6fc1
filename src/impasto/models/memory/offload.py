"""Keeping weights in host memory, with a copy on the device only while they compute.

Diffusers' own offload is all components or none, expects them in the order of one request, and is undone and redone
by every LoRA load. Here a module's own call fetches it, so any order of calls is right. Weights never change, so the
host keeps its copy and nothing is copied back.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from accelerate.hooks import ModelHook
from accelerate.utils import send_to_device

from impasto.errors import RequestError
from impasto.models.components import Role, layers_of, role_of
from impasto.models.memory.pinned import pin
from impasto.options import ModelOptions

FLAGS: dict[Role, str] = {
    "text encoder": "text_encoder_cpu_offload",
    "image encoder": "image_encoder_cpu_offload",
    "denoiser": "dit_cpu_offload",
    "VAE": "vae_cpu_offload",
}
LAYERWISE = "dit_layerwise_offload"
BLOCKS_ON_DEVICE = 2  # the one that computes, and the next

_Copies = dict[int, tuple[torch.Tensor, torch.Tensor]]  # a host's weight and the device's, by the id of the first


def offloads(options: ModelOptions, role: Role | None) -> bool:
    return role is not None and getattr(options, FLAGS[role])


class Offload:
    """Puts components on the device. An offloaded one stays from its call until another component is called."""

    def __init__(self, modules: dict[str, Any], options: ModelOptions, device: torch.device) -> None:
        self._device = device
        self._guest: _Weights | None = None
        self._blocks = _Blocks(device)
        active = any(getattr(options, field) for field in (*FLAGS.values(), LAYERWISE))
        for name, module in modules.items():
            role = role_of(name, type(module))
            layerwise = role == "denoiser" and options.dit_layerwise_offload
            weights = None
            if layerwise or offloads(options, role):
                _refuse_immovable(name, module, LAYERWISE if layerwise else FLAGS[role or "denoiser"])
                layers = streamed_layers(name, module) if layerwise else []
                for layer in layers:
                    self._blocks.add(layer)
                weights = _Weights(module, device, without=layers)
                if not offloads(options, role):
                    weights.move()
                    weights = None
            else:
                module.to(device)
            if active:
                self._watch(module, role, weights)

    def release(self) -> None:
        """Leave every offloaded weight on the host alone."""
        self._blocks.release()
        if self._guest is not None:
            self._guest.release()
            self._guest = None

    def _watch(self, module: Any, role: Role | None, weights: "_Weights | None") -> None:
        # A helper with no role, such as a ControlNet, runs beside the denoiser and must not send it away.
        enter = functools.partial(self._enter, role, weights) if role else lambda *_: None
        module._hf_hook = _Hook(self._device, enter)
        # Pipelines call the insides of encoders and VAEs too.
        for part in module.modules() if weights and role != "denoiser" else [module]:
            part.register_forward_pre_hook(enter, prepend=True)
        if weights and role != "denoiser":  # some send their inputs to `encoder.device`, which is the host
            module.register_forward_pre_hook(lambda _, *inputs: send_to_device(inputs, self._device), with_kwargs=True)

    def _enter(self, role: Role, weights: "_Weights | None", *_: Any) -> None:
        if role != "denoiser":
            self._blocks.release()
        if weights is not self._guest:
            self.release()
            if weights is not None:
                weights.fetch()
                self._guest = weights


class Sleep:
    """Weights that have left the device for host memory, and know the way back."""

    def __init__(self, modules: Collection[torch.nn.Module], device: torch.device) -> None:
        self._device = device
        tables: list[Any] = [t for root in modules for m in root.modules() for t in (m._parameters, m._buffers)]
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

    def __init__(self, device: torch.device, enter: Any) -> None:
        self.execution_device = device
        self._enter = enter

    def pre_forward(self, module: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._enter()
        return args, kwargs


class _Blocks:
    """Lends each block its weights for one call, and meanwhile copies those of the block that followed it last time.

    On a GPU the copies are made on a second stream, and the host waits for neither. Torch gives memory that a stream
    allocated to that stream alone, and each round of copies first waits for the computing that is queued. So memory
    is overwritten only after its last reader, and is reused however far the host runs ahead.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = None
        self._pins = device.type == "cuda"
        self._next: dict[_Weights, _Weights] = {}
        self._last: _Weights | None = None
        self._ahead: dict[_Weights, _Copies] = {}  # of one block at most

    def add(self, layer: torch.nn.Module) -> None:
        if self._device.type == "cuda" and self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
        block = _Weights(layer, self._device)
        self._pin(block)
        layer.register_forward_pre_hook(lambda *_: self._enter(block), prepend=True)
        layer.register_forward_hook(lambda _, __, output: self._leave(block, output), always_call=True)

    def release(self) -> None:
        self._ahead = {}

    def _enter(self, block: "_Weights") -> None:
        if self._last is not None:
            self._next[self._last] = block
        self._last = block
        copies = self._ahead.get(block)
        self.release()  # before a wrong guess is made good, so that it takes no room
        if copies is None:
            copies = self._start_copying(block)
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        if following := self._next.get(block):  # itself, while the block cache skips all the others
            self._ahead = {following: copies if following is block else self._start_copying(following)}
        block.fetch(copies)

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
    """The parameters under a module. They are looked up at each fetch, since LoRAs come and go."""

    def __init__(self, root: torch.nn.Module, device: torch.device, without: Collection[torch.nn.Module] = ()) -> None:
        self._root = root
        self._device = device
        self._without = set(without)
        self._lent: list[tuple[Any, str, torch.Tensor]] = []

    def parameters(self) -> list[torch.Tensor]:
        found = (weight for module in self._modules(self._root) for weight in module._parameters.values())
        return list({id(weight): weight for weight in found if weight is not None}.values())

    def copies(self, non_blocking: bool = False) -> _Copies:
        with torch.inference_mode(False), torch.no_grad():
            return {id(host): (host, _copy(host, self._device, non_blocking)) for host in self.parameters()}

    def fetch(self, ready: _Copies | None = None) -> None:
        copies = {key: copy for key, (_, copy) in (ready or {}).items()}  # tied weights stay tied
        try:
            with torch.inference_mode(False), torch.no_grad():  # the next run may be in another mode
                for module in dict.fromkeys(self._modules(self._root)):
                    for name, host in module._parameters.items():
                        if host is not None:
                            if id(host) not in copies:
                                copies[id(host)] = _copy(host, self._device)
                            self._lent.append((module, name, host))
                            module._parameters[name] = copies[id(host)]
                    for name, buffer in module._buffers.items():  # small, so they stay
                        if buffer is not None:
                            module._buffers[name] = buffer.to(self._device)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        for module, name, host in self._lent:
            if (dtype := module._parameters[name].dtype) != host.dtype:  # some pipelines cast their VAE to and fro
                host.data = host.data.to(dtype)
            module._parameters[name] = host
        self._lent.clear()

    def move(self) -> None:
        self.fetch()
        self._lent.clear()

    def _modules(self, module: torch.nn.Module) -> Iterator[Any]:
        if module not in self._without:
            yield module
            for child in module.children():
                yield from self._modules(child)


def _copy(host: torch.Tensor, device: torch.device, non_blocking: bool = False) -> torch.Tensor:
    # A real copy on a CPU too, so that every device takes the same path.
    copy = host.clone() if host.device == device else host.to(device, non_blocking=non_blocking)
    return copy if isinstance(copy, torch.nn.Parameter) else torch.nn.Parameter(copy, requires_grad=False)


def streamed_layers(name: str, denoiser: torch.nn.Module) -> list[torch.nn.Module]:
    if not (layers := list(dict.fromkeys(layers_of(denoiser)))):
        raise RequestError(f"the {name} has no list of blocks; use dit_cpu_offload", LAYERWISE)
    return layers


def _refuse_immovable(name: str, module: torch.nn.Module, field: str) -> None:
    if any(type(weight).__module__.startswith("bitsandbytes") for weight in module.parameters()):
        raise RequestError(f"the {name} is quantized by bitsandbytes, which holds it on the GPU; drop it", field)
