"""A pipeline's call of its noise scheduler's `step`."""

import copy
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from impasto.utils.generators import default_generator
from impasto.utils.tensors import Args, Kwargs

_signature = functools.cache(inspect.signature)


class SchedulerCall:
    """The bound arguments of a scheduler step, which can be run as they are, with another output, or as a dry run."""

    def __init__(
        self, scheduler: Any, step: Callable[..., object], args: Args, kwargs: Kwargs, generator: torch.Generator | None
    ) -> None:
        """`generator` is the run's own, if it has one."""
        self.scheduler = scheduler
        self._step = step
        signature = _signature(step)
        self._bound = signature.bind(scheduler, *args, **kwargs)
        self._self, self._output = list(signature.parameters)[:2]
        arguments = self._bound.arguments
        if "generator" in signature.parameters and arguments.get("generator") is None:
            arguments["generator"] = generator  # some pipelines leave a stochastic scheduler to the global one
        self.output: Any = arguments.get(self._output)
        self.latent: Any = arguments.get("sample")
        self._variance: torch.Tensor | None = None
        self.has_output = False  # True if the output is a tensor of the latent's shape, and so can be replaced
        if isinstance(self.output, torch.Tensor) and isinstance(self.latent, torch.Tensor):
            if self.output.ndim > 1 and self.output.shape[1] == 2 * self.latent.shape[1]:
                self.output, self._variance = self.output.chunk(2, dim=1)  # a learned variance is never replaced
            self.has_output = self.output.shape == self.latent.shape

    def run(self, output: torch.Tensor | None = None) -> object:
        """Take the step, with `output` in place of the pipeline's if given."""
        if output is None:
            return self._run({})
        self.output = output
        return self._run({self._output: self._with_variance(output)})

    def clean_latent(self, result: Any) -> torch.Tensor:
        """After the step, return the scheduler's estimate of the final latent, or else the latent as it is."""
        scheduler, latent = self.scheduler, next_latent(result)
        config = getattr(scheduler, "config", {})
        if not isinstance(result, torch.Tensor) and len(result) > 1 and getattr(result[1], "shape", 0) == latent.shape:
            estimate = result[1]
        elif config.get("predict_x0") or config.get("algorithm_type", "").endswith("++"):
            estimate = scheduler.model_outputs[-1]
        elif "FlowMatch" in type(scheduler).__name__ and self.has_output and getattr(scheduler, "step_index", None):
            estimate = self.latent + (scheduler.sigmas[-1] - scheduler.sigmas[scheduler.step_index - 1]) * self.output
        elif config.get("prediction_type") == "epsilon" and self.has_output and not hasattr(scheduler, "sigmas"):
            signal = scheduler.alphas_cumprod[int(self._bound.arguments["timestep"])]
            estimate = (self.latent - (1 - signal).sqrt() * self.output) / signal.sqrt()
        else:
            estimate = latent
        return torch.as_tensor(estimate).to(latent.dtype, copy=True)

    def dry_run(self, output: torch.Tensor) -> torch.Tensor:
        """Return the next latent in float32, computed on copies of the scheduler and the generator."""
        # A noise sampler gives the same noise for the same interval, and is costly to copy.
        shared = (getattr(self.scheduler, name, None) for name in ("config", "noise_sampler"))
        scheduler = copy.deepcopy(self.scheduler, {id(part): part for part in shared})
        changes = {
            self._self: scheduler,
            self._output: self._with_variance(output.float()),
            "sample": self.latent.to(torch.float32, copy=True),
        }
        if generator := self._bound.arguments.get("generator"):
            changes["generator"] = tree_map_only(torch.Generator, lambda each: each.clone_state(), generator)
        return next_latent(self._run(changes))

    def noise_levels(self) -> list[float]:
        """Return the loop's remaining timesteps as fractions of the range. Image-to-image starts part way in."""
        timesteps = torch.as_tensor(getattr(self.scheduler, "timesteps", ())).cpu()
        start = getattr(self.scheduler, "begin_index", None)
        if start is None and (timestep := self._bound.arguments.get("timestep")) is not None and timesteps.ndim == 1:
            matches = (timesteps == torch.as_tensor(timestep).max().cpu()).nonzero()
            start = int(matches[0]) if len(matches) else 0
        scale = getattr(self.scheduler, "config", {}).get("num_train_timesteps", 1)
        return [float(timestep.max()) / scale for timestep in timesteps[start:]] or [1.0]

    def noise_state(self) -> Hashable:
        """Return a value that changes across a step if the scheduler draws noise in it."""
        state = tuple(generator.get_state().numpy().tobytes() for generator in self._generators())
        return state, getattr(self.scheduler, "noise_sampler", None) is not None

    def _with_variance(self, output: torch.Tensor) -> torch.Tensor:
        return output if self._variance is None else torch.cat([output, self._variance], dim=1)

    def _generators(self) -> list[torch.Generator]:
        """Return the generators from which the step may draw: one, one for each sample, or the global one."""
        if (given := self._bound.arguments.get("generator", ())) is not None:
            return [each for each in tree_leaves(given) if isinstance(each, torch.Generator)]
        return [default_generator(self.latent.device if isinstance(self.latent, torch.Tensor) else torch.device("cpu"))]

    def _run(self, changes: Kwargs) -> object:
        bound = copy.copy(self._bound)
        bound.arguments = self._bound.arguments | changes
        return self._step(*bound.args, **bound.kwargs)


def next_latent(result: Any) -> torch.Tensor:
    """Return the latent in a scheduler's result, which is a tensor, a tuple or an output class."""
    latent: torch.Tensor = result if isinstance(result, torch.Tensor) else result[0]
    return latent
