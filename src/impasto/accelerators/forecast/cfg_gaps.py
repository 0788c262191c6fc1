"""What guidance did at a step, read off the denoiser's own outputs with no knowledge of its formula."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

MAX_BRANCHES = 2


def branch_gaps(answers: Iterable[Any], guided: torch.Tensor) -> list[torch.Tensor]:
    """How far each branch of a step lies from the guided output.

    The branches drift apart at another pace than they move together, which the guided output alone hides. The last
    is left out, since the others and the guided output span it. So is any that the pipeline reshapes before guidance.
    """
    branches: list[torch.Tensor] = []
    for answer in answers:
        parts = answer.values() if isinstance(answer, Mapping) else answer if isinstance(answer, tuple) else [answer]
        for part in parts:
            if isinstance(part, torch.Tensor) and part.shape[1:] == guided.shape[1:] and len(part) % len(guided) == 0:
                branches += part.split(len(guided))  # batched guidance has its branches in one call
                break
    return [branch.to(guided.device).float() - guided for branch in branches[:-1][:MAX_BRANCHES]]
