"""The parts of `torch.cuda` that the simulated GPU answers. Work is done at once, so streams have nothing to order."""

import contextlib
import time
from types import SimpleNamespace

import torch

from gpu_simulator.state import state

GPU = torch.device("cuda", 0)
NAME = "Simulated GPU"

_TorchGenerator = torch.Generator


def is_cuda(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return device.type == "cuda"


class CudaGenerator(_TorchGenerator):
    """A generator that only the GPU may draw from. As with CUDA, a seed gives other numbers than on the CPU."""

    device = GPU

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ state.seed_mask)

    def initial_seed(self):
        return super().initial_seed() ^ state.seed_mask


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, _TorchGenerator)

    def __call__(cls, device="cpu"):
        return CudaGenerator() if is_cuda(device) else _TorchGenerator(device)


class Generator(metaclass=_AnyGenerator):
    """Takes the place of `torch.Generator`."""


class Event:
    """A CUDA event that records the host's clock."""

    def __init__(self, **_):
        self._seconds = 0.0

    def record(self, *_):
        self._seconds = time.perf_counter()

    def synchronize(self):
        state.synchronize()

    def elapsed_time(self, end):
        return (end._seconds - self._seconds) * 1000


class Stream:
    """A CUDA stream that never has pending work."""

    def __init__(self, *_, **__):
        pass

    def wait_stream(self, other):
        pass

    def record_event(self, event):
        event.record()
        return event

    def synchronize(self):
        state.synchronize()


default_generator = CudaGenerator()


def _properties(*_):
    major, minor = state.capability
    sizes = dict(total_memory=state.capacity, multi_processor_count=128)
    sizes |= dict(memory_clock_rate=10_501_000, memory_bus_width=384)  # by which transformers picks its MoE kernel
    return SimpleNamespace(name=NAME, major=major, minor=minor, uuid="simulated", gcnArchName=NAME, **sizes)


def _register(address, size, flags):
    state.pinned[address] = size
    return 0


def _unregister(address):
    del state.pinned[address]
    return 0


def _nothing(*_, **__):
    pass


def install():
    functions = dict(
        is_available=lambda: True,
        init=_nothing,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=is_cuda,
        _exchange_device=lambda _: 0,  # `torch.cuda.device` calls these two
        _maybe_exchange_device=lambda _: 0,
        get_device_properties=_properties,
        get_device_name=lambda *_: NAME,
        get_device_capability=lambda *_, **__: state.capability,
        get_arch_list=lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
        is_bf16_supported=lambda *_, **__: state.capability >= (8, 0),
        # Memory. The allocator keeps nothing in reserve.
        empty_cache=_nothing,
        mem_get_info=lambda *_: (state.capacity - state.used, state.capacity),
        memory_allocated=lambda *_: state.used,
        memory_reserved=lambda *_: state.used,
        max_memory_allocated=lambda *_: state.peak,
        max_memory_reserved=lambda *_: state.peak,
        reset_peak_memory_stats=lambda *_: setattr(state, "peak", state.used),
        set_per_process_memory_fraction=lambda fraction, *_: setattr(state, "fraction", fraction),
        host_memory_stats=dict,
        cudart=lambda: SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister),
        # Order and time.
        Event=Event,
        _sleep=_nothing,
        Stream=Stream,
        current_stream=Stream,
        stream=lambda _: contextlib.nullcontext(),
        synchronize=lambda *_, **__: state.synchronize(),
        set_sync_debug_mode=lambda mode: setattr(state, "sync_is_error", mode == "error"),
        is_current_stream_capturing=lambda: False,
        # Randomness.
        default_generators=(default_generator,),
        manual_seed=default_generator.manual_seed,
        manual_seed_all=default_generator.manual_seed,
        get_rng_state=lambda *_: default_generator.get_state(),
        set_rng_state=lambda saved, *_: default_generator.set_state(saved),
    )
    vars(torch.cuda).update(functions)
    torch.accelerator.synchronize = torch.cuda.synchronize
    torch.Generator = Generator
