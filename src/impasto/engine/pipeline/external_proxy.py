"""A run's own view of a model that is no diffusers pipeline."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from impasto.engine.pipeline.denoiser_call import DenoiserCall, wait_for
from impasto.engine.pipeline.proxy import Hooks, watched
from impasto.engine.pipeline.torch_state import TorchState
from impasto.external import ExternalModel


class _Nothing(torch.nn.Module):
    """A call of it ends a run's turn, and passes the seam by."""

    def forward(self) -> None:
        pass


_NOTHING = _Nothing()


@contextmanager
def viewing_external(model: ExternalModel, hooks: Hooks, ambient: TorchState) -> Iterator[Any]:
    view = copy.copy(model)
    made = [view]

    def denoise(*args: Any, **kwargs: Any) -> Any:
        return hooks.denoise(model.denoiser, {}, args, kwargs)

    def follow(scheduler: Any) -> Any:
        mine = copy.copy(scheduler)
        mine.__class__, mine._impasto = watched(scheduler.__class__), hooks
        made.append(mine)
        hooks.schedule_changed()
        return mine

    def pause() -> None:
        wait_for(DenoiserCall(_NOTHING, {}, (), {}, ambient, is_pause=True))

    vars(view).update(denoiser=denoise, follow=follow, pause=pause)
    try:
        yield view
    finally:
        for mine in made:  # they form cycles, which would keep the run's tensors until a collection
            vars(mine).clear()
