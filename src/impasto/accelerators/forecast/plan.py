"""The plan file: the techniques that speed up a run, their settings and weights, and what they were tuned for."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from impasto.errors import RequestError
from impasto.options import PLANNED, ModelOptions
from impasto.request import MAX_STEPS, storable
from impasto.utils.files import read_json, write_text
from impasto.utils.parsing import check_size
from impasto.utils.schema import Schema

VERSION = 3
MAX_DEPTH = 8


def _as_saved(settings: object) -> object:
    """Convert settings as saving does, so that they compare equal to a file's. JSON lacks DPM-Solver's infinity."""
    return json.loads(json.dumps(storable(settings)), parse_constant=lambda name: None)


Settings = Annotated[dict[str, object], AfterValidator(_as_saved)]


class Weights(Schema):
    """The weights that give one step's output as a sum of earlier tensors. Each list starts with the newest."""

    outputs: list[float] = Field(min_length=1, max_length=MAX_DEPTH)  # the outputs of the computed steps so far
    latents: list[float]  # this step's latent, then the latent at each of those outputs
    branches: list[list[float]] = Field([])  # for each of those outputs, its CFG gaps
    means: list[float] = Field([])  # for the channel means of all those tensors, in the same order

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.latents) != len(self.outputs) + 1:
            raise ValueError("latents must be one longer than outputs")
        if len(self.branches) not in (0, len(self.outputs)):
            raise ValueError("branches must be empty, or as long as outputs")
        if len(self.means) not in (0, len(self.outputs) + len(self.latents) + sum(map(len, self.branches))):
            raise ValueError("means must be empty, or have a weight for each of the others")
        return self


class Target(Schema):
    """What a plan was fitted for: the model, the noise scheduler, and the request fields that affect it."""

    model: str
    fingerprint: str
    scheduler: str
    scheduler_settings: Settings
    num_inference_steps: int | None = None
    settings: Settings  # size, guidance and the like
    delivered: Settings = Field(default_factory=dict)  # the size that came out, given or not
    others: list[Settings] = Field([])  # the settings of any rows that differed from the first


class Score(Schema):
    """A plan's speed and fidelity, measured on outputs that it was not fitted on."""

    samples: int
    cut: float  # the full run's denoiser work over the plan's
    speed: float  # the full run's time over the plan's
    mean_psnr: float
    worst_psnr: float
    metric: str | None = None  # that of the fields below
    mean: float | None = None
    worst: float | None = None
    floor: float | None = None
    below: int | None = None  # how many of the samples were under the floor
    coverage: float | None = None  # the share of outputs that is claimed to reach the floor
    confidence: float | None = None  # of that claim


class _File(Schema):
    def save(self, path: str | os.PathLike[str]) -> None:
        # pydantic's own writer fails on a name that is not UTF-8.
        write_text(Path(path), json.dumps(self.model_dump(), indent=1) + "\n")


class Plan(_File):
    """The result of `impasto tune` for one model and step count: the techniques to run it with."""

    version: Literal[1, 2, 3] = 3
    fitted_for: Target
    speedup: float | None = None  # the goal that it was tuned for, by which a request picks it from a PlanSet
    steps: int = Field(ge=1)  # of the scheduler, over all its loops; Heun takes two for each inference step
    first_loop: int = Field(ge=1)  # the steps that the scheduler announces for its first loop
    computed: list[int]
    weights: list[list[Weights | None]] = Field([], repr=False)  # [step][stream]; empty means unfitted
    first_timestep_shift: float | None = None  # added to the timestep that the denoiser gets at step 0
    cache_config: dict[str, Any] | None = None  # the block cache's settings
    cache_within_steps: bool = False  # the cache works within the computed steps, and not in place of the forecast
    num_inference_steps: int | None = Field(None, ge=1, le=MAX_STEPS)  # to run in place of those that were asked for
    accelerators: dict[str, dict[str, Any]] = Field({})  # as in a request
    use_tiny_decoder: bool = False
    load_options: dict[str, Any] = Field({})
    fallback: "Plan | None" = Field(None, repr=False)  # for the same goal, on an engine without the load options
    score: Score | None = None

    @property
    def skips_steps(self) -> bool:
        """Whether the plan needs the forecast."""
        if self.cache_config and not self.cache_within_steps:
            return False
        return len(self.computed) < self.steps or bool(self.weights or self.first_timestep_shift)

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        check_size(self.cache_config, "cache_config", finite=True)
        if self.computed[:1] != [0] or self.computed != sorted(set(self.computed)) or self.computed[-1] >= self.steps:
            raise ValueError(f"computed must rise from 0 and stay under {self.steps}")
        if len(self.weights) not in (0, self.steps):
            raise ValueError(f"weights has {len(self.weights)} rows for {self.steps} steps")
        check_size(self.accelerators, "accelerators", finite=True)
        if others := self.load_options.keys() - PLANNED:
            raise ValueError(f"load_options may hold only {', '.join(PLANNED)}, not {min(others)[:100]}")
        ModelOptions.parse({"model_path": "any", **self.load_options})
        if self.use_tiny_decoder and "tiny_decoder" not in self.load_options:
            raise ValueError("use_tiny_decoder needs a tiny_decoder in load_options")
        if self.fallback and (self.fallback.load_options or self.fallback.fallback):
            raise ValueError("fallback must need no load options")
        return self

    @classmethod
    def load(cls, source: object) -> "Plan":
        """Load a plan from a path, or from the data of a plan file. If it has several, return the first."""
        return plans_in(load_plans(source))[0]


class PlanSet(_File):
    """Plans for several step counts or speeds, in one file."""

    version: Literal[2, 3] = 3
    plans: list[Plan] = Field(min_length=1)


def load_plans(source: object) -> Plan | PlanSet:
    """Load the plans from a path, or from the data of a plan file."""
    if isinstance(source, Plan | PlanSet):
        return source
    name, data = "the value", source
    if isinstance(source, str | os.PathLike):
        name, data = str(source), read_json(Path(source), "cache_plan")
    remedy = "make one with `impasto tune`"
    if not isinstance(data, Mapping) or "version" not in data:
        raise RequestError(f"{name} is not a plan; {remedy}", "cache_plan")
    if not isinstance(data["version"], int | float):
        raise RequestError(f"{name} is damaged (version: should be a number); {remedy}", "cache_plan")
    if data["version"] not in range(1, VERSION + 1):
        found = f"{name} has format version {data['version']}, and this Impasto reads up to {VERSION}"
        raise RequestError(f"{found}; upgrade, or {remedy}", "cache_plan")
    try:
        return PlanSet.parse(data) if "plans" in data else Plan.parse(data)
    except RequestError as error:
        raise RequestError(f"{name} is damaged ({error}); {remedy}", "cache_plan") from error


def plans_in(source: Plan | PlanSet) -> list[Plan]:
    return source.plans if isinstance(source, PlanSet) else [source]


def for_speedup(source: Plan | PlanSet, speedup: float | None) -> list[Plan]:
    """Return the plans that were tuned for `speedup`, or all of them if none is asked for."""
    plans = plans_in(source)
    if found := [plan for plan in plans if speedup in (None, plan.speedup)]:
        return found
    if not (tuned := _either(f"{plan.speedup:g}" for plan in plans if plan.speedup)):
        raise RequestError(
            "cannot be given with this cache_plan, which names no speeds to pick from; drop it", "speedup"
        )
    raise RequestError(f"cache_plan was tuned for {tuned}, not {speedup:g}; ask for that, or tune again", "speedup")


def preferred(source: Plan | PlanSet, speedup: float | None, steps: int | None) -> Plan:
    """Return the first plan for this speed and step count, or else the first for this speed."""
    plans = for_speedup(source, speedup)
    return next((plan for plan in plans if plan.fitted_for.num_inference_steps == steps), plans[0])


def pick(source: Plan | PlanSet, speedup: float | None, steps: int | None) -> Plan:
    """Return the first plan for this speed and step count."""
    plans = for_speedup(source, speedup)
    for plan in plans:
        if plan.fitted_for.num_inference_steps == steps:
            return plan
    counts = _either(str(plan.fitted_for.num_inference_steps) for plan in plans)
    remedy = f"ask for {counts} steps, or tune again"
    raise RequestError(f"it was fitted for num_inference_steps {counts}, not {steps}; {remedy}", "cache_plan")


def _either(words: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(words))
