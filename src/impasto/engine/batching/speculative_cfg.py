"""Speculative CFG: predicts a step's later denoiser calls from its first, so that they can run at the same time.

Many pipelines call the denoiser once for each CFG branch, and the calls of a step differ from each other as they did
in the step before. A speculative output is used only if the call that then arrives is equal in every value.
"""

from dataclasses import dataclass, replace

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from impasto.engine.pipeline.denoiser_call import DenoiserCall
from impasto.utils.tensors import is_equal

_MAX_CALLS = 3  # speculative calls in a step
_MAX_MISSES = 3  # in a run, since each wastes a call


class _Snapshot:
    """A call's arguments as they were when it was made."""

    def __init__(self, call: DenoiserCall) -> None:
        leaves, self.structure = tree_flatten((call.args, call.kwargs))
        # torch counts no writes to an inference tensor, so only a copy can reveal one.
        self.leaves = [v.clone() if isinstance(v, torch.Tensor) and v.is_inference() else v for v in leaves]
        self.is_plain = all(isinstance(leaf, torch.Tensor | int | float | str | None) for leaf in leaves)
        attributes = [(name, id(value)) for name, value in call.attributes.items()]
        self.key = id(call.denoiser), self.structure, call.torch_state.key, attributes
        self._versions = self._read_versions()

    @property
    def is_unmodified(self) -> bool:
        return self._versions == self._read_versions()

    def equal_leaves(self, other: "_Snapshot") -> list[bool]:
        return [is_equal(a, b) for a, b in zip(self.leaves, other.leaves, strict=True)]

    def _read_versions(self) -> list[int]:
        return [leaf._version for leaf in self.leaves if isinstance(leaf, torch.Tensor) and not leaf.is_inference()]


@dataclass
class _LaterCall:
    """A step's second or later denoiser call, kept to predict that of the next step."""

    snapshot: _Snapshot
    shared_leaves: list[bool] | None = None  # which of its arguments were equal to the first call's


class SpeculativeCFG:
    """Speculatively batches a step's CFG calls. Each pipeline run has its own instance."""

    def __init__(self) -> None:
        self._step = -1
        self._first: _Snapshot | None = None
        self._later: list[_LaterCall] = []
        self._pending: list[tuple[DenoiserCall, _Snapshot, _LaterCall]] = []  # each with the call that it imitates
        self._misses = 0

    def lookup(self, call: DenoiserCall, step: int) -> object:
        """Return the output of `call` if it was computed speculatively, or else None.

        At a step's first call, also set `call.speculative` to the calls that are likely to follow.
        """
        if self._misses >= _MAX_MISSES:
            return None
        snapshot = _Snapshot(call)
        if step != self._step:
            self._misses += sum(unused.output is not None for unused, *_ in self._pending)
            self._pending = [] if call.is_last else self._predict(call, snapshot)
            self._step, self._first, self._later = step, snapshot, []
            call.speculative = [predicted for predicted, *_ in self._pending]
            return None
        later, output = _LaterCall(snapshot), None
        if self._pending:
            predicted, expected, earlier = self._pending.pop(0)
            if predicted.output is None:  # it did not run, and a comparison would wait for the device
                later.shared_leaves = earlier.shared_leaves
            elif expected.is_unmodified and expected.key == snapshot.key and all(expected.equal_leaves(snapshot)):
                later.shared_leaves, output = earlier.shared_leaves, predicted.output
            else:
                self._misses += 1
        if len(self._later) < _MAX_CALLS:
            self._later.append(later)
        return output

    def _predict(self, call: DenoiserCall, now: _Snapshot) -> list[tuple[DenoiserCall, _Snapshot, _LaterCall]]:
        """Repeat the last step's later calls, with this step's values where they had shared the first call's."""
        predictions, first = [], self._first
        for later in self._later:
            then = later.snapshot
            if not (first and now.is_plain and then.is_plain and first.key == then.key == now.key):
                break
            shared = later.shared_leaves = later.shared_leaves or first.equal_leaves(then)
            leaves = [new if same else old for new, old, same in zip(now.leaves, then.leaves, shared, strict=True)]
            args, kwargs = tree_unflatten(leaves, now.structure)
            predicted = replace(call, args=args, kwargs=kwargs, speculative=())
            predictions.append((predicted, _Snapshot(predicted), later))
        return predictions
