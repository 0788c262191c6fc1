"""Guessing a step's later denoiser calls from its first, so that they can run beside it.

Guidance calls come one after another, and differ as they did at the step before. A guess's output is used only if the
call that then arrives is the same in every value.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from impasto.engine.pipeline.denoiser_call import DenoiserCall

_MAX_GUESSES = 3  # in a step
_MAX_MISSES = 3  # in a run, since each is a call wasted


class _Arguments:
    """A call's arguments as they were when it was made."""

    def __init__(self, call: DenoiserCall) -> None:
        leaves, structure = tree_flatten((call.args, call.kwargs))
        # Writes to an inference tensor are not counted, so only a copy can show one.
        self.leaves = [leaf.clone() if _is_tensor(leaf) and leaf.is_inference() else leaf for leaf in leaves]
        self.plain = all(isinstance(leaf, torch.Tensor | int | float | str | None) for leaf in leaves)
        self.structure = structure
        self.kind = id(call.denoiser), structure, call.ambient.state, [(k, id(v)) for k, v in call.attributes.items()]
        self._writes = self._count_writes()

    @property
    def intact(self) -> bool:
        return self._writes == self._count_writes()

    def _count_writes(self) -> list[int]:
        return [leaf._version for leaf in self.leaves if _is_tensor(leaf) and not leaf.is_inference()]


@dataclass
class _Later:
    """A call that came after the first, and which of its arguments were the first's."""

    arguments: _Arguments
    follows: list[bool] | None = None


class SpeculativeCFG:
    """One run's."""

    def __init__(self) -> None:
        self._step = -1
        self._first: _Arguments | None = None
        self._later: list[_Later] = []
        self._guesses: list[tuple[DenoiserCall, _Arguments, _Later]] = []
        self._misses = 0

    def answer(self, call: DenoiserCall, step: int) -> Any:
        """The output, if a guess has computed it. Otherwise None, and a step's first call is given its guesses."""
        if self._misses >= _MAX_MISSES:
            return None
        arguments = _Arguments(call)
        if step != self._step:
            self._misses += sum(guess.output is not None for guess, *_ in self._guesses)
            self._guesses = self._guess(call, arguments)
            self._step, self._first, self._later = step, arguments, []
            call.guesses = [guess for guess, *_ in self._guesses]
            return None
        later, output = _Later(arguments), None
        if self._guesses:
            guess, guessed, before = self._guesses.pop(0)
            if guess.output is None:
                later.follows = before.follows  # it did not run, and a comparison would wait for the device
            elif guessed.intact and guessed.kind == arguments.kind and all(_alike(guessed, arguments)):
                later.follows, output = before.follows, guess.output
            else:
                self._misses += 1
        if len(self._later) < _MAX_GUESSES:
            self._later.append(later)
        return output

    def _guess(self, call: DenoiserCall, now: _Arguments) -> list[tuple[DenoiserCall, _Arguments, _Later]]:
        guesses, first = [], self._first
        for later in self._later:
            then = later.arguments
            if not (first and now.plain and then.plain and first.kind == then.kind == now.kind):
                break
            later.follows = later.follows or _alike(first, then)
            leaves = [new if own else old for new, old, own in zip(now.leaves, then.leaves, later.follows, strict=True)]
            args, kwargs = tree_unflatten(leaves, now.structure)
            guess = replace(call, args=args, kwargs=kwargs, guesses=())
            guesses.append((guess, _Arguments(guess), later))
        return guesses


def _alike(ours: _Arguments, theirs: _Arguments) -> list[bool]:
    return [a is b or _equal(a, b) for a, b in zip(ours.leaves, theirs.leaves, strict=True)]


def _equal(a: Any, b: Any) -> bool:
    if _is_tensor(a) and _is_tensor(b):
        return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
    return type(a) is type(b) and bool(a == b)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)
