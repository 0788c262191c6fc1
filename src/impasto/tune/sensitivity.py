"""Estimates how much error each layer of a denoiser would add to its output in int8, from one backward pass.

Rounding to steps of size s adds noise of variance s² / 12 to each weight and each input. To first order, the squared
error of the output is the sum of those variances, each times the squared derivative of the output by that value. The
gradient of a random projection of the output estimates all those derivatives at once.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.checkpoint import checkpoint

from impasto.compilation.compiler import replace_forwards
from impasto.compilation.int8.convolution import scales_of_input, scales_of_weight
from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.errors import RequestError, one_line
from impasto.models.transforms.compile import is_compiled
from impasto.models.transforms.quantization import INT8_MATMUL
from impasto.utils.blocks import all_blocks, repeated_blocks
from impasto.utils.tensors import tensors_in

_MIN_TOKENS = 32  # with fewer, a layer's time goes to reading its weight

_Forward = Callable[..., Any]


@dataclass(frozen=True)
class Sensitivity:
    """What one call shows of each layer that it ran, by path."""

    errors: dict[str, float]  # the layer's share of the output's squared error
    costs: dict[str, int]  # in multiplications


def measure_sensitivity(call: DenoiserCall, layers: Mapping[str, Module]) -> Sensitivity:
    """Run a call forward and backward, and leave the denoiser as it was. Raise a RequestError if that is impossible."""
    denoiser, probe = call.denoiser, _Probe()
    compiled = (repeated_blocks(denoiser) or [denoiser]) if is_compiled(denoiser) else []
    try:
        with replace_forwards({module: functools.partial(type(module).forward, module) for module in compiled}):
            forwards = {block: _recomputed(block) for block in all_blocks(denoiser)}
            forwards |= {layer: probe.watched(path, layer) for path, layer in layers.items()}
            forwards[denoiser] = functools.partial(probe.differentiate, denoiser.forward)
            with replace_forwards(forwards):
                call.forward_eager(call.args, call.kwargs)
    except RuntimeError as error:  # out of memory, or a kernel that has no derivative
        raise RequestError(f"the denoiser cannot run backward to find sensitive layers ({one_line(error)})") from error
    if not 0 < (total := sum(probe.errors.values())) < math.inf:
        raise RequestError("the denoiser's gradients are zero or not finite, so they show no sensitive layers")
    return Sensitivity({path: error / total for path, error in probe.errors.items()}, dict(probe.costs))


class _Probe:
    """Collects the errors and the costs of layers during one backward pass."""

    def __init__(self) -> None:
        self.errors: dict[str, float] = {}
        self.costs = Counter[str]()
        # Every watched tensor depends on this. Only its gradient is asked for, so no parameter is given one.
        self._anchor = torch.zeros((), requires_grad=True)

    def differentiate(self, forward: _Forward, /, *args: object, **kwargs: object) -> None:
        with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # they may be from inference mode
            with torch.autograd.graph.save_on_cpu():
                outputs = [tensor for tensor in tensors_in(forward(*args, **kwargs)) if tensor.requires_grad]
            generator = torch.Generator().manual_seed(0)
            directions = [_direction(tensor.shape, generator).to(tensor) for tensor in outputs]
            torch.autograd.grad(outputs, self._anchor, directions, allow_unused=True)

    def watched(self, path: str, layer: Any) -> _Forward:
        """Return a `forward` for the layer that reports the gradients of its input and of its weight."""
        stock, is_linear = layer.forward, isinstance(layer, torch.nn.Linear)

        def on_input(input: Tensor, gradient: Tensor) -> None:
            self._add_error(path, _rotated_scales(input) if is_linear else scales_of_input(input)[0], gradient)
            tokens = input.numel() // (layer.in_features if is_linear else layer.in_channels * math.prod(layer.stride))
            self.costs[path] += max(tokens, _MIN_TOKENS) * layer._parameters["weight"].numel()

        def on_weight(weight: Tensor, gradient: Tensor) -> None:
            self._add_error(path, _rotated_scales(weight) if is_linear else scales_of_weight(weight), gradient)

        def forward(input: Tensor, *args: object, **kwargs: object) -> object:
            weight = layer._parameters["weight"]
            layer._parameters["weight"] = _Watch.apply(weight.detach(), self._anchor, on_weight)
            try:
                return stock(_Watch.apply(input, self._anchor, on_input), *args, **kwargs)
            finally:
                layer._parameters["weight"] = weight

        return forward

    def _add_error(self, path: str, scales: Tensor, gradient: Tensor) -> None:
        """Add the effect of rounding a tensor whose rows have these scales. A rotation leaves a row's norm as it is."""
        norms = torch.linalg.vector_norm(gradient.reshape(len(scales), -1), dim=1, dtype=torch.float32)
        self.errors[path] = self.errors.get(path, 0) + float((norms * scales.flatten()).square().sum()) / 12


class _Watch(torch.autograd.Function):
    """The identity, which passes its tensor and that tensor's gradient to a function during the backward pass."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, anchor: Tensor, report: Callable[[Tensor, Tensor], None]) -> Tensor:
        context.save_for_backward(tensor)
        context.report = report
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if gradient.numel():  # an expert may have been given no tokens
            context.report(*context.saved_tensors, gradient)
        return gradient, None, None


def _direction(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Return white noise plus noise along each axis alone. Later steps remove grain, but keep a shift of a channel."""
    axes = ([size if axis == kept else 1 for axis, size in enumerate(shape)] for kept in range(1, len(shape)))
    return sum((torch.randn(sizes, generator=generator) for sizes in axes), torch.randn(shape, generator=generator))


def _recomputed(block: Module) -> _Forward:
    """Return a `forward` that keeps only the block's inputs, and runs the block again in the backward pass."""
    stock = block.forward

    def forward(*args: object, **kwargs: object) -> object:
        leaves, structure = tree_flatten((args, kwargs))  # only positional tensors would move to host memory
        calls = iter([stock])

        def run(*leaves: object) -> object:
            args, kwargs = tree_unflatten(leaves, structure)
            # The first call is inside the block's hooks. The second must enter them, for offload to bring its weights.
            with replace_forwards({block: stock}):
                return next(calls, block)(*args, **kwargs)

        return checkpoint(run, *leaves, use_reentrant=False, preserve_rng_state=False)

    return forward


def _rotated_scales(tensor: Tensor) -> Tensor:
    from impasto.models.formats.quantized import Quantized  # comfy-kitchen is imported only when it is needed

    return Quantized.of(tensor.reshape(-1, tensor.shape[-1]).contiguous(), INT8_MATMUL).parts["scale"]
