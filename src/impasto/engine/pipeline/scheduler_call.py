"""A call of a scheduler's `step`, which the engine can make with another output, or try without effect."""

import copy
import functools
import inspect
from collections.abc import Hashable
from typing import Any

import torch

_signature = functools.cache(inspect.signature)


class SchedulerCall:
    def __init__(
        self, scheduler: Any, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any], generator: torch.Generator
    ) -> None:
        self.scheduler = scheduler
        self._step = step
        signature = _signature(step)
        self._bound = signature.bind(scheduler, *args, **kwargs)
        self._self, self._output = list(signature.parameters)[:2]
        arguments = self._bound.arguments
        if "generator" in signature.parameters and arguments.get("generator") is None:
            arguments["generator"] = generator  # some pipelines leave a stochastic sampler to the global one
        self.output: Any = arguments.get(self._output)
        self.latent: Any = arguments.get("sample")
        self._variance: torch.Tensor | None = None
        self.can_forecast = False
        if isinstance(self.output, torch.Tensor) and isinstance(self.latent, torch.Tensor):
            if self.output.ndim > 1 and self.output.shape[1] == 2 * self.latent.shape[1]:
                self.output, self._variance = self.output.chunk(2, dim=1)  # a learned variance is held, not forecast
            self.can_forecast = self.output.shape == self.latent.shape

    def run(self, output: torch.Tensor | None = None) -> Any:
        """Take the step, with `output` in place of the pipeline's if given."""
        if output is None:
            return self._run({})
        self.output = output
        return self._run({self._output: self._whole(output)})

    def clean_latent(self, result: Any) -> torch.Tensor:
        """After the step: the sampler's best guess at the end of its path, or else the latent as it is."""
        scheduler, latent = self.scheduler, next_latent(result)
        config = getattr(scheduler, "config", {})
        if not isinstance(result, torch.Tensor) and len(result) > 1 and getattr(result[1], "shape", 0) == latent.shape:
            guess = result[1]
        elif config.get("predict_x0") or config.get("algorithm_type", "").endswith("++"):
            guess = scheduler.model_outputs[-1]
        elif "FlowMatch" in type(scheduler).__name__ and self.can_forecast and getattr(scheduler, "step_index", None):
            guess = self.latent + (scheduler.sigmas[-1] - scheduler.sigmas[scheduler.step_index - 1]) * self.output
        elif config.get("prediction_type") == "epsilon" and self.can_forecast and not hasattr(scheduler, "sigmas"):
            signal = scheduler.alphas_cumprod[int(self._bound.arguments["timestep"])]
            guess = (self.latent - (1 - signal).sqrt() * self.output) / signal.sqrt()
        else:
            guess = latent
        return torch.as_tensor(guess).to(latent.dtype, copy=True)

    def trial(self, output: torch.Tensor) -> torch.Tensor:
        """The next latent in float32, from copies of the scheduler and the generator."""
        # A noise sampler gives the same noise for the same interval, and is costly to copy.
        shared = (getattr(self.scheduler, name, None) for name in ("config", "noise_sampler"))
        scheduler = copy.deepcopy(self.scheduler, {id(part): part for part in shared})
        changes = {
            self._self: scheduler,
            self._output: self._whole(output.float()),
            "sample": self.latent.to(torch.float32, copy=True),
        }
        if generator := self._generator():
            changes["generator"] = generator.clone_state()
        return next_latent(self._run(changes))

    def levels_ahead(self) -> list[float]:
        """This loop's timesteps from this one on, as shares of the range. Picture-to-picture starts part way in."""
        timesteps = torch.as_tensor(getattr(self.scheduler, "timesteps", ())).cpu()
        start = getattr(self.scheduler, "begin_index", None)
        if start is None and (timestep := self._bound.arguments.get("timestep")) is not None and timesteps.ndim == 1:
            matches = (timesteps == torch.as_tensor(timestep).max().cpu()).nonzero()
            start = int(matches[0]) if len(matches) else 0
        scale = getattr(self.scheduler, "config", {}).get("num_train_timesteps", 1)
        return [float(timestep.max()) / scale for timestep in timesteps[start:]] or [1.0]

    def noise_state(self) -> Hashable:
        """Changes across a step if the sampler draws noise."""
        generator = self._generator()
        state = generator.get_state().numpy().tobytes() if generator else None
        return state, getattr(self.scheduler, "noise_sampler", None) is not None

    def _whole(self, output: torch.Tensor) -> torch.Tensor:
        return output if self._variance is None else torch.cat([output, self._variance], dim=1)

    def _generator(self) -> torch.Generator | None:
        generator = self._bound.arguments.get("generator")
        return generator if isinstance(generator, torch.Generator) else None

    def _run(self, changes: dict[str, Any]) -> Any:
        bound = copy.copy(self._bound)
        bound.arguments = self._bound.arguments | changes
        return self._step(*bound.args, **bound.kwargs)


def next_latent(result: Any) -> torch.Tensor:
    latent: torch.Tensor = result if isinstance(result, torch.Tensor) else result[0]
    return latent
