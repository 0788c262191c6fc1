"""Chooses a request's noise scheduler: the model's own, or another class or config that is checked to work with it."""

import difflib
import inspect
import re
import traceback
import typing
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import diffusers
import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError

from impasto.errors import RequestError, one_line, suggestion
from impasto.models.checkpoint import Checkpoint, settings_of
from impasto.models.sampling.signature import Signature, signature_of
from impasto.utils.schema import describe_invalid

SHIFTS = ("shift", "flow_shift")
SHIFT_SETTINGS = {*SHIFTS, "use_dynamic_shifting"}
_DPM = "DPMSolverMultistepScheduler"
_DPM_2M = {"algorithm_type": "dpmsolver++", "solver_order": 2, "solver_type": "midpoint"}
_DPM_2M_SDE = _DPM_2M | {"algorithm_type": "sde-dpmsolver++"}

# ComfyUI's sampler names, as diffusers' classes and settings. The first class that fits the model is used, with those
# of the settings that it has.
SAMPLERS: dict[str, tuple[tuple[str, ...], dict[str, object]]] = {
    "euler": (
        ("EulerDiscreteScheduler", "FlowMatchEulerDiscreteScheduler", "EDMEulerScheduler", "MiniMaxH3Scheduler"),
        {"stochastic_sampling": False},
    ),
    "euler_ancestral": (("EulerAncestralDiscreteScheduler",), {}),
    "heun": (("HeunDiscreteScheduler", "FlowMatchHeunDiscreteScheduler"), {}),
    "dpm_2": (("KDPM2DiscreteScheduler",), {}),
    "dpm_2_ancestral": (("KDPM2AncestralDiscreteScheduler",), {}),
    "lms": (("LMSDiscreteScheduler",), {}),
    "dpmpp_sde": (("DPMSolverSDEScheduler",), {}),
    "dpmpp_2m": ((_DPM, f"EDM{_DPM}"), _DPM_2M),
    "dpmpp_2m_sde": ((_DPM, f"EDM{_DPM}"), _DPM_2M_SDE),
    "dpmpp_2m_sde_heun": ((_DPM, f"EDM{_DPM}"), _DPM_2M_SDE | {"solver_type": "heun"}),
    "dpmpp_3m_sde": ((_DPM,), _DPM_2M_SDE | {"solver_order": 3}),
    "ddim": (("DDIMScheduler",), {}),
    "ddpm": (("DDPMScheduler",), {}),
    "deis": (("DEISMultistepScheduler",), {}),
    # For a flow model, this sampler is an Euler step to the clean latent, and fresh noise.
    "lcm": (("LCMScheduler", "FlowMatchEulerDiscreteScheduler", "MiniMaxH3Scheduler"), {"stochastic_sampling": True}),
    "sa_solver": (("SASolverScheduler",), {}),
    # ComfyUI's uni_pc is the bh1 variant, which in diffusers gives NaN at a last sigma of 0.
    "uni_pc": (("UniPCMultistepScheduler",), {"solver_type": "bh2"}),
    "uni_pc_bh2": (("UniPCMultistepScheduler",), {"solver_type": "bh2"}),
}
# What ComfyUI calls schedulers, as a suffix of the sampler's name.
SPACINGS = {"karras": "use_karras_sigmas", "exponential": "use_exponential_sigmas", "beta": "use_beta_sigmas"}

_MULTISTEP = ("DEISMultistep", "DPMSolverMultistep", "DPMSolverSinglestep", "SASolver", "UniPCMultistep")
# Classes in one group interpret the denoiser's output alike, and so are interchangeable. Other classes are not.
_GROUPS = {
    "flow matching": ("FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete", "FlowMatchLCM", *_MULTISTEP),
    "discrete diffusion": (
        *("DDIM", "DDIMParallel", "DDPM", "DDPMParallel", "PNDM", "LCM", "TCD", "DPMSolverSDE", *_MULTISTEP),
        *("EulerDiscrete", "EulerAncestralDiscrete", "HeunDiscrete", "LMSDiscrete"),
        *("KDPM2Discrete", "KDPM2AncestralDiscrete"),
    ),
    "EDM": ("EDMEuler", "EDMDPMSolverMultistep"),
    "CogVideoX's diffusion": ("CogVideoXDDIM", "CogVideoXDPM"),
}
_MAX_ORDER, _MAX_COUNT = 4, 10_000  # limits on settings, as schedulers allocate memory by them


@dataclass(frozen=True)
class SchedulerChoice:
    """A scheduler class, and the changes to the model's own scheduler config that it is built with."""

    name: str
    changes: dict[str, object] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # the whole config, with the changes
    is_other_class: bool = False
    option: str | None = None  # the request field to name in an error, if the request made the choice

    def build(self, own: diffusers.SchedulerMixin) -> diffusers.SchedulerMixin:
        """Build the scheduler from the model's own, as `SchedulerClass.from_config(own.config, **changes)`."""
        scheduler_class = getattr(diffusers, self.name) if self.is_other_class else type(own)
        return scheduler_class.from_config(own.config, **self.changes)

    def changed(self, changes: Mapping[str, object]) -> "SchedulerChoice":
        return replace(self, changes=self.changes | dict(changes), settings=self.settings | dict(changes))

    def unshifted(self) -> dict[str, object]:
        """Return the config changes under which sigmas run exactly as they are given."""
        plain = dict.fromkeys(SHIFTS, 1.0) | {"use_dynamic_shifting": False, "shift_terminal": None}
        return {key: value for key, value in plain.items() if key in self.settings}

    def refusal(self, error: Exception, pipeline: str) -> RequestError | None:
        """Return the RequestError to raise if a run's error comes from the requested scheduler, or else None."""
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        inside = any("scheduler" in frame.f_globals.get("__name__", "") for frame in frames)
        if self.option is None or not (inside or "scheduler" in str(error).lower()):
            return None
        cause = f"{pipeline} cannot run with this {self.name} ({type(error).__name__}: {one_line(error, 200)})"
        return RequestError(f"{cause}; choose another", self.option)


def named_scheduler(name: str | None, checkpoint: Checkpoint) -> SchedulerChoice:
    """Return the scheduler for a class or sampler name, configured for this model. None gives the model's own."""
    own, settings = checkpoint.scheduler
    if name is None:
        return SchedulerChoice(own, settings=settings)
    if not own:
        raise RequestError("this model has no diffusers scheduler to replace; drop it", "scheduler")
    # In ComfyUI, `_gpu` only says where the noise is drawn.
    match = re.fullmatch(rf"(.*?)(?:_gpu)?(?:_({'|'.join(SPACINGS)}))?", name, re.DOTALL)
    assert match
    sampler, spacing = match.groups()
    classes, wanted = SAMPLERS.get(sampler) or ((_class_name(name, checkpoint),), {})
    kind, usable = _usable_classes(own, settings)
    if (found := next((each for each in classes if each in usable), None)) is None:
        cause = f"{name} cannot serve this model, whose {own} does {kind}"
        raise RequestError(f"{cause}; {_alternatives(checkpoint)}", "scheduler")
    choice = SchedulerChoice(own, settings=settings) if found == own else _as_class(found, kind, checkpoint)
    if spacing and SPACINGS[spacing] not in choice.settings:
        raise RequestError(f"{found} has no {spacing} spacing; use {sampler}", "scheduler")
    wanted = wanted | ({key: word == spacing for word, key in SPACINGS.items()} if spacing else {})
    changes = {key: value for key, value in wanted.items() if choice.settings.get(key, value) != value}
    return replace(choice.changed(changes), option="scheduler")


def choose_scheduler(values: Mapping[str, Any], signature: Signature, checkpoint: Checkpoint) -> SchedulerChoice:
    """Apply a request's scheduler, scheduler_config and flow_shift, or refuse the one at fault."""
    choice = named_scheduler(values.get("scheduler"), checkpoint)
    if "flow_shift" in values and not signature.parameter("flow_shift"):
        choice = choice.changed(_fixed_shift(values["flow_shift"], choice))
    if config := values.get("scheduler_config"):
        if "flow_shift" in values and config.keys() & SHIFT_SETTINGS:
            raise RequestError("sets the shift, and so does flow_shift; drop one", "scheduler_config")
        choice = replace(choice.changed(_checked_config(config, choice)), option="scheduler_config")
        if config.keys() & SHIFTS and choice.settings.get("use_dynamic_shifting"):
            cause = "a fixed shift has no effect, as this model's shift follows the size"
            raise RequestError(f"{cause}; use flow_shift, or set use_dynamic_shifting to false", "scheduler_config")
    if choice.option and (problem := _incompatibility(choice, signature, checkpoint)):
        if config and "scheduler" in values:  # raises if the class fails without the config too
            choose_scheduler({key: values[key] for key in values.keys() - {"scheduler_config"}}, signature, checkpoint)
        hint = "change it" if config else _alternatives(checkpoint, signature)
        raise RequestError(f"{problem}; {hint}", choice.option)
    return choice


def _class_name(name: str, checkpoint: Checkpoint) -> str:
    classes = [each for each in dir(diffusers) if each.endswith("Scheduler")]
    if name not in classes:
        close = difflib.get_close_matches(name, [*SAMPLERS, *classes], 1, 0.8)
        hint = f"did you mean {close[0]}?" if close else _alternatives(checkpoint)
        raise RequestError(f"diffusers has no scheduler for {name}; {hint}", "scheduler")
    return name


def _usable_classes(own: str, settings: Mapping[str, object]) -> tuple[str, set[str]]:
    """Return the kind of sampling that the model was trained for, and the scheduler classes that do it."""
    for kind, stems in _GROUPS.items():
        names = {f"{stem}Scheduler" for stem in stems}
        if own in names and (kind != "flow matching" or settings.get("use_flow_sigmas", True)):
            return kind, names
    return "sampling of its own", {own}


def _as_class(name: str, kind: str, checkpoint: Checkpoint) -> SchedulerChoice:
    """Switch class. from_config alone would drop a flow model's shift, assume it predicts noise, or clip latents."""
    own, scheduler_class = checkpoint.scheduler[1], getattr(diffusers, name)
    if backends := getattr(scheduler_class, "_backends", None):  # diffusers' placeholder for a missing library
        raise RequestError(f"{name} needs {backends[-1]}; install it, or choose another", "scheduler")
    settings = settings_of(scheduler_class, checkpoint.scheduler_config)
    choice = SchedulerChoice(name, settings=settings, is_other_class=True)
    if settings.get("clip_sample") and "vae" in checkpoint.components and not own.get("clip_sample"):
        choice = choice.changed({"clip_sample": False})  # the clipping range is for pixels, not latents
    if kind != "flow matching":
        return choice
    shift = own.get("shift", own.get("flow_shift", 1.0))
    flow = dict.fromkeys(SHIFTS, shift) | {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
    return choice.changed({key: value for key, value in flow.items() if key in settings})


def _fixed_shift(shift: float, choice: SchedulerChoice) -> dict[str, object]:
    key = "flow_shift" if choice.settings.get("use_flow_sigmas") else "shift"
    if key not in choice.settings:
        raise RequestError(f"this model's {choice.name or 'scheduler'} has no flow shift; drop it", "flow_shift")
    # Dynamic shifting would ignore a fixed shift.
    return {key: shift} | ({"use_dynamic_shifting": False} if choice.settings.get("use_dynamic_shifting") else {})


def _checked_config(config: Mapping[str, object], choice: SchedulerChoice) -> dict[str, object]:
    """Validate a scheduler_config, as schedulers take the text "false" for true and ignore unknown settings."""
    if not choice.name:
        raise RequestError("this model has no diffusers scheduler to configure; drop it", "scheduler_config")
    types: dict[str, object] = {}
    with suppress(AttributeError, NameError, TypeError):  # the model may bring a class of its own
        types = typing.get_type_hints(getattr(diffusers, choice.name).__init__)
    for key, value in config.items():
        if key not in choice.settings:
            hint = suggestion(key, choice.settings, f"it has {', '.join(choice.settings)}")
            raise RequestError(f"{choice.name} has no setting {key[:100]}; {hint}", "scheduler_config")
        if (problem := _setting_error(key, value, types.get(key, object), choice.settings[key])) is not None:
            raise RequestError(f"{key} {problem}", "scheduler_config")
    return dict(config)


def _setting_error(key: str, value: object, annotation: Any, current: object) -> str | None:
    limit = _MAX_ORDER if key.endswith("_order") else _MAX_COUNT
    if isinstance(value, int | float) and abs(value) > limit and not key.endswith("seed"):
        return f"is over the limit of {limit:,}; lower it"
    if value is None or value == current or (annotation is int and type(current) is type(value) is float):
        return None  # diffusers' annotations leave out None in places, and call some floats int
    try:
        TypeAdapter(annotation, config={"arbitrary_types_allowed": True}).validate_python(value, strict=True)
    except ValidationError as error:
        return describe_invalid(error.errors()[0])
    return None


def _incompatibility(choice: SchedulerChoice, signature: Signature, checkpoint: Checkpoint) -> str | None:
    """Return why the pipeline cannot run with this scheduler, as far as that shows before any weights are loaded."""
    name, pipeline = choice.name, signature.name
    kind, usable = _usable_classes(*checkpoint.scheduler)
    if usable == {name}:
        return None  # such a class is stepped in its own way, so only the real run can test it
    scheduler_class, source = getattr(diffusers, name), _source_of(signature.pipeline_class)
    if checkpoint.two_stages and not hasattr(scheduler_class, "set_shift"):
        return f"{name} cannot run the second stage's schedule"
    arguments = _schedule_arguments(source, choice.settings)
    if missing := _missing_feature(scheduler_class, getattr(diffusers, checkpoint.scheduler[0]), source, arguments):
        return f"{pipeline} needs a scheduler {missing}, and {name} is not one"
    try:
        is_finite = _dry_run(scheduler := scheduler_class(**choice.settings), arguments)
    except Exception as error:
        if isinstance(error, AssertionError) and "mu" in arguments:
            return f"{name} works in {pipeline} only with use_dynamic_shifting, and an exponential time_shift_type"
        return f"{name} fails with these settings ({type(error).__name__}: {one_line(error, 200)})"
    if kind == "flow matching":
        if not (scheduler.sigmas.max() <= 1.001 and (scheduler.sigmas.diff() <= 0).all()):
            return f"with these settings, the sigmas of {name} do not fall from 1 to 0, as flow matching needs"
    elif source and "scale_model_input" not in source and abs(float(scheduler.init_noise_sigma) - 1) > 1e-3:
        return f"{name} needs its input scaled, which {pipeline} does not do"
    return None if is_finite else f"{name} gives NaN or infinity with these settings"


def _schedule_arguments(source: str, settings: Mapping[str, object]) -> dict[str, object]:
    """Return arguments for a short schedule, of the same kind as the pipeline's code passes to set_timesteps."""
    drops_sigmas = "use_flow_sigmas" in source and settings.get("use_flow_sigmas")
    has_sigmas = re.search(r"\bsigmas = (\w+\.linspace|get_default)", source) and not drops_sigmas
    has_mu = re.search(r"\bmu=mu\b", source) or settings.get("use_dynamic_shifting")
    steps: dict[str, object] = {"sigmas": np.linspace(1, 0.25, 4)} if has_sigmas else {"num_inference_steps": 4}
    return steps | ({"mu": 1.0} if has_mu else {})


def _missing_feature(scheduler_class: type, own_class: type, source: str, arguments: Iterable[str]) -> str | None:
    """Describe a method or argument of the model's own scheduler that the pipeline uses and this class lacks."""

    def takes(candidate: type, method: str, argument: str) -> bool:
        return argument in inspect.signature(getattr(candidate, method)).parameters

    used = [("set_timesteps", argument) for argument in arguments]
    used += [("step", key) for key in ("generator", "eta") if re.search(rf"scheduler\.step\([^)]*\b{key}=", source)]
    for method, argument in used:
        if takes(own_class, method, argument) and not takes(scheduler_class, method, argument):
            return f"whose {method} takes {argument}"
    # A modular pipeline's blocks, which have no self.scheduler, also hold the code of workflows that will not run.
    for method in re.findall(r"self\.scheduler\.(scale_noise|add_noise|scale_model_input)\(", source):
        if hasattr(own_class, method) and not hasattr(scheduler_class, method):
            return f"that has {method}"
    return None


def _dry_run(scheduler: diffusers.SchedulerMixin, arguments: Mapping[str, object]) -> bool:
    """Step a scheduler through a short schedule on a tiny tensor, and return whether the values stayed finite."""
    sample = torch.ones(1, 3, 2, 2)
    takes = inspect.signature(scheduler.set_timesteps).parameters
    scheduler.set_timesteps(**{"num_inference_steps": 4} | {key: v for key, v in arguments.items() if key in takes})
    noise = {"generator": torch.Generator()} if "generator" in inspect.signature(scheduler.step).parameters else {}
    # A noise sampler would draw its seed from the global generator, which is the caller's.
    for timestep in () if hasattr(scheduler, "noise_sampler") else scheduler.timesteps:
        if hasattr(scheduler, "scale_model_input"):
            scheduler.scale_model_input(sample, timestep)
        output = torch.full_like(sample, 0.5)
        if str(scheduler.config.get("variance_type")).startswith("learned"):
            output = output.repeat(1, 2, 1, 1)
        sample = scheduler.step(output, timestep, sample, **noise)[0]
    return bool(sample.isfinite().all())


@cache
def _source_of(pipeline_class: type) -> str:
    """Return the source code of a pipeline class or of a modular pipeline's blocks, or "" if it cannot be read."""
    with suppress(OSError, TypeError):
        return "".join(map(inspect.getsource, getattr(pipeline_class, "block_types", [pipeline_class])))
    return ""


def usable_samplers(checkpoint: Checkpoint, signature: Signature | None = None) -> list[str]:
    """Return the names in SAMPLERS that work with this model."""
    names = []
    for name, (classes, _) in SAMPLERS.items():
        with suppress(RequestError):
            if _usable_classes(*checkpoint.scheduler)[1].isdisjoint(classes):
                continue
            choice = named_scheduler(name, checkpoint)
            if not _incompatibility(choice, signature or signature_of(checkpoint.pipeline_class), checkpoint):
                names.append(name)
    return names


def _alternatives(checkpoint: Checkpoint, signature: Signature | None = None) -> str:
    """Return the hint of an error message about a scheduler."""
    names = usable_samplers(checkpoint, signature)
    return f"choose from {', '.join(names)}" if names else "drop it"
