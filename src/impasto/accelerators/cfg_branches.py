"""Finds the conditional CFG branch among a step's denoiser outputs, and derives the other branches from it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from impasto.accelerators.base import SchedulerStep

_MAX_UNEXPLAINED = 0.5  # of the guided output's norm; rescaling is not linear, and so leaves some
_MIN_WEIGHT = 0.9  # CFG leads away from the other branches, so the conditional one has 1 or more. An average has not


class DenoiserOutput:
    """A denoiser's output as tensors that have a row for each sample, whatever containers it came in."""

    def __init__(self, output: object) -> None:
        self._leaves, self._structure = tree_flatten(output, is_leaf=_is_list_of_samples)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [torch.stack(leaf) if type(leaf) is list else leaf for leaf in self._leaves if leaf is not None]

    @property
    def is_plain(self) -> bool:
        """Whether it holds only such tensors. A KV cache cannot be derived from another branch's."""
        return all(leaf is None or type(leaf) is list or getattr(leaf, "ndim", 0) for leaf in self._leaves)

    def holding(self, tensors: Sequence[torch.Tensor]) -> object:
        """Return an output of this one's form, with other tensors."""
        new = iter(tensors)
        leaves = [x if x is None else list(next(new)) if type(x) is list else next(new) for x in self._leaves]
        return tree_unflatten(leaves, self._structure)


@dataclass(frozen=True)
class ConditionalBranch:
    """Where a step's conditional branch is: in the rows `part` of the `parts` equal ones of a call."""

    call: Hashable  # its DenoiserInput.branch
    part: int
    parts: int  # more than 1 for batched CFG


class BranchGaps:
    """The differences between each CFG branch and the conditional one, as they were at one step."""

    def __init__(self, outputs: Mapping[Hashable, DenoiserOutput], conditional: ConditionalBranch) -> None:
        self.conditional = conditional
        self._outputs = outputs
        bases = [tensor.chunk(conditional.parts)[conditional.part] for tensor in outputs[conditional.call].tensors]
        self._gaps = {
            call: [t.float().unflatten(0, (-1, len(base))) - base for t, base in zip(out.tensors, bases, strict=True)]
            for call, out in outputs.items()
        }

    def __contains__(self, call: Hashable) -> bool:
        return call in self._gaps

    def derive(self, call: Hashable, conditional: DenoiserOutput, scale: float) -> object:
        """Return the output of a call: the conditional branch's current output, plus `scale` times the call's gaps."""
        pairs = zip(conditional.tensors, self._gaps[call], strict=True)
        return self._outputs[call].holding([(base + scale * gap).flatten(0, 1).to(base.dtype) for base, gap in pairs])


def find_conditional(
    outputs: Mapping[Hashable, DenoiserOutput], steps: Sequence[SchedulerStep]
) -> ConditionalBranch | None:
    """Return the branch that weighs most in the guided output of any of the schedulers, if that looks like CFG."""
    if not all(output.is_plain for output in outputs.values()):
        return None
    tensors = {call: output.tensors for call, output in outputs.items()}
    if len({tuple(tensor.shape[1:] for tensor in each) for each in tensors.values()}) > 1:
        return None
    for step in steps:
        guided = step.output if step.pipeline_output is None else step.pipeline_output
        for stream in zip(*tensors.values(), strict=True):
            if any(len(tensor) % len(guided) for tensor in stream):
                continue
            branches = {
                ConditionalBranch(call, part, len(tensor) // len(guided)): rows
                for call, tensor in zip(tensors, stream, strict=True)
                for part, rows in enumerate(tensor.split(len(guided)))
            }
            if len(branches) > 1 and (index := _heaviest(list(branches.values()), guided, step.latent)) is not None:
                return list(branches)[index]
    return None


def _heaviest(branches: Sequence[torch.Tensor], guided: torch.Tensor, latent: torch.Tensor) -> int | None:
    """Fit the guided output as a sum of the branches and the latent, and return the conditional branch's index."""
    target, *others = (tensor.cpu().double().flatten() for tensor in (guided, latent))
    for crop in _crops(branches[0].squeeze().shape, guided.squeeze().shape):
        first, *rest = (branch.squeeze()[crop].cpu().double().flatten() for branch in branches)
        terms = torch.stack([first, *(branch - first for branch in rest), *others], dim=1)
        if not (terms.isfinite().all() and target.isfinite().all()):
            return None
        fit = torch.linalg.lstsq(terms, target[:, None], driver="gelsd").solution[:, 0]
        if (terms @ fit - target).norm() < _MAX_UNEXPLAINED * target.norm():
            weights = fit[1:-1] / fit[0]  # so that they sum to 1, though the pipeline may scale or negate
            weights = torch.cat([1 - weights.sum()[None], weights])
            return int(weights.argmax()) if weights.max() >= _MIN_WEIGHT else None
    return None


def _crops(whole: torch.Size, used: torch.Size) -> list[tuple[slice, ...]]:
    """Return the parts of an output that a pipeline may have used, as it drops a variance or an input's tokens."""
    if whole.numel() == used.numel():
        return [()]
    if len(whole) != len(used) or any(size > limit for size, limit in zip(used, whole, strict=True)):
        return []
    return [tuple(slice(size) for size in used), tuple(slice(-size, None) for size in used)]


def _is_list_of_samples(value: Any) -> bool:
    is_tensors = type(value) is list and all(isinstance(item, torch.Tensor) for item in value)
    return is_tensors and len({item.shape for item in value}) == 1
