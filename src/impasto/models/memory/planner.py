"""Automatic offload: choosing from a model's configuration the cheapest offload with which it fits in VRAM."""

import copy
import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from rich.filesize import decimal

from impasto.errors import ModelError, RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.devices import CUDA_CONTEXT, choose_device, context_bytes, free_bytes
from impasto.models.loading import check_options
from impasto.models.lora.registry import Lora
from impasto.models.memory.footprint import Estimate, Footprint
from impasto.models.memory.offload import FLAGS, LAYERWISE_FLAGS
from impasto.models.partial_load import Part
from impasto.options import OFFLOAD_FIELDS, ModelOptions
from impasto.utils.host_memory import HostMemory, host_memory

USABLE_SHARE = 0.9  # of the free memory; the rest is for fragmentation, the kernels' workspaces and later LoRAs
_GIB = 2**30
_ROLES = {field: role for role, field in [*FLAGS.items(), *LAYERWISE_FLAGS.items()]}


@dataclass(frozen=True)
class Machine:
    """The memory to plan for, in bytes. A `device` of None is a recent CUDA GPU that is not here."""

    name: str
    device: torch.device | None
    free: int
    host: HostMemory

    @classmethod
    def of(cls, options: ModelOptions, device_gib: float | None = None, host_gib: float | None = None) -> Self:
        """Describe this machine as it is now, with the given sizes in place of its own."""
        host = HostMemory(int(host_gib * _GIB), int(host_gib * _GIB)) if host_gib else host_memory()
        if device_gib:
            total = int(device_gib * _GIB)
            return cls(f"a GPU of {device_gib:g} GiB", None, total - min(CUDA_CONTEXT, total // 8), host)
        device = choose_device(options.device)
        if device.type != "cuda":
            return cls(str(device), device, host.available, host)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return cls(str(device), device, free_bytes(device) + cached, host)


@dataclass(frozen=True)
class MemoryPlan:
    """The offload that was chosen, and how well the model then fits."""

    options: ModelOptions  # with the chosen fields on
    chosen: tuple[str, ...]
    fits: Estimate | None  # the largest estimate that fits, or None if not even the weights do
    device_bytes: int
    summary: str  # one line, with the numbers
    host_is_short: bool  # the weights that stay on the host exceed its available memory
    refusal: str | None  # the reason that it cannot load


class Planner:
    """Finds the cheapest offload with which a model fits a machine. Flags that were given stay as they are."""

    def __init__(self, footprint: Footprint, machine: Machine) -> None:
        self._checkpoint, self.footprint, self.machine = footprint.checkpoint, footprint, machine

    def plan(self, measure: bool = False, **changes: object) -> MemoryPlan:
        """Choose the offload. `changes` override load options, to see what they would save.

        Measuring a video's decode takes seconds, so unless `measure` is set, it is skipped where even its bound fits.
        """
        options, footprint = self._checkpoint.options.model_copy(update=changes), self.footprint
        usable = self.machine.free * USABLE_SHARE
        if not measure and footprint.peak(options, "bound") <= usable:
            return self._make_plan(options, (), "bound")
        placements = self._placements(options)
        estimate: Estimate
        for estimate in ("whole", "tiled"):
            if fitting := [chosen for chosen, each in placements.items() if footprint.peak(each, estimate) <= usable]:
                chosen = min(fitting, key=lambda chosen: self._drawbacks(placements[chosen]))
                return self._make_plan(placements[chosen], chosen, estimate)
        loadable = [c for c, each in placements.items() if footprint.peak(each, "weights") <= self.machine.free]
        estimate = "tiled" if loadable else "weights"
        chosen = min(loadable or placements, key=lambda chosen: footprint.peak(placements[chosen], estimate))
        return self._make_plan(placements[chosen], chosen, "weights" if loadable else None)

    def refusal(self, plan: MemoryPlan) -> ModelError:
        remedy = f"`impasto info {self._checkpoint.name}` gives flags that need less"
        return ModelError(f"{plan.refusal}; {remedy}, and --auto-offload false skips this check")

    def _drawbacks(self, options: ModelOptions) -> tuple[bool, bool]:
        """Return a sort key that outranks a placement's speed: first a decode that must be tiled, then paging."""
        footprint, machine = self.footprint, self.machine
        return footprint.peak(options, "whole") > machine.free, footprint.host_bytes(options) > machine.host.available

    def _placements(self, options: ModelOptions) -> dict[tuple[str, ...], ModelOptions]:
        """Return the options for each subset of the offload fields that may be turned on, the cheapest first."""
        may_choose = options.auto_offload and self.footprint.has_own_memory
        fields = [field for field, obstacle in self._obstacles.items() if not obstacle] if may_choose else []
        if self.footprint.rewrites_prompts:
            fields.sort(key=lambda field: field == LAYERWISE_FLAGS["text encoder"])
        masks = itertools.product((False, True), repeat=len(fields))
        sets = [tuple(itertools.compress(fields, reversed(mask))) for mask in masks]
        return {chosen: options.model_copy(update=dict.fromkeys(chosen, True)) for chosen in sets}

    @cached_property
    def _obstacles(self) -> dict[str, str | None]:
        """For each offload field that is off and applies to a component, why it cannot be chosen, or None."""
        options = self._checkpoint.options
        roles = {weights.role for weights in self.footprint.weights(options)}
        fields = [field for field in OFFLOAD_FIELDS if _ROLES[field] in roles and not getattr(options, field)]
        return {field: self._obstacle(field) for field in fields}

    def _obstacle(self, field: str) -> str | None:
        options = self._checkpoint.options
        if getattr(options, field) is False:
            return "it was set to false"
        if _ROLES[field] == "denoiser" and self.footprint.tensor_ranks > 1:
            return "the weights are sharded by --tp-size"
        if _ROLES[field] in self.footprint.unknown.values():
            return f"a {_ROLES[field]} cannot be measured"
        trial = copy.copy(self._checkpoint)
        trial.options = options.model_copy(update={field: True})
        try:
            check_options(trial)
        except RequestError as error:
            return error.reason.partition(";")[0]
        return None

    def _make_plan(self, options: ModelOptions, chosen: tuple[str, ...], fits: Estimate | None) -> MemoryPlan:
        footprint, machine = self.footprint, self.machine
        estimate: Estimate = "tiled" if fits == "weights" else fits or "weights"
        need, on_host = footprint.peak(options, estimate), footprint.host_bytes(options)
        host_is_short = on_host > machine.host.available
        summary = self._summary(options, chosen, fits, need)
        if host_is_short:
            summary += f" The host has {decimal(machine.host.available)} free, so weights are paged from disk, slowly."
        refusal = self._device_refusal(options, chosen) if fits is None and footprint.has_own_memory else None
        return MemoryPlan(options, chosen, fits, need, summary, host_is_short, refusal or self._host_refusal(options))

    def _summary(self, options: ModelOptions, chosen: tuple[str, ...], fits: Estimate | None, need: int) -> str:
        footprint, machine = self.footprint, self.machine
        at = f"At {footprint.size}" if footprint.size else "Without its activations"
        start = f"Chose {_flags(chosen)}. {at} the model then" if chosen else f"{at} the model"
        amount = {"bound": "at most", None: "over"}.get(fits, "about")
        text = f"{start} needs {amount} {decimal(need)} on {machine.name}, which has {decimal(machine.free)} free"
        if footprint.has_own_memory and (on_host := footprint.host_bytes(options)):
            text += f", and {decimal(on_host)} of host memory"
        if footprint.size and fits != "bound" and (unmeasured := footprint.unmeasured(options)):
            text += f", not counting the activations of the {' and the '.join(unmeasured)}"
        if fits == "tiled":
            whole = decimal(footprint.peak(options, "whole"))
            return f"{text}. A whole decode needs {whole}, so it may run in tiles, which changes the output slightly."
        return f"{text}. It may run out; ask for a smaller output." if fits == "weights" else f"{text}."

    def _device_refusal(self, options: ModelOptions, chosen: tuple[str, ...]) -> str:
        machine, stages = self.machine, self.footprint.stages(options, "weights")
        stage = max(stages, key=stages.__getitem__)
        with_flags = f"even with {_flags(chosen)}, " if chosen else ""
        when = f" while the {stage} works" if stages[stage] > min(stages.values()) else ""
        text = f"{with_flags}its weights take {decimal(stages[stage])}{when}, and {decimal(machine.free)} is free"
        obstacles = [f"{_flags([field])} is ruled out, as {why}" for field, why in self._obstacles.items() if why]
        return "; ".join([f"{self._checkpoint.name} does not fit on {machine.name}: {text}", *obstacles])

    def _host_refusal(self, options: ModelOptions) -> str | None:
        """Return why loading exhausts the host, which holds all components before any is placed. macOS grows swap."""
        host, footprint = self.machine.host, self.footprint
        most = host.total + host.swap
        if sys.platform == "darwin" or sum(weights.size for weights in footprint.weights(options)) <= most:
            return None
        if (private := footprint.private_bytes(options)) <= most:
            return None
        text = f"loading copies, casts or quantizes {decimal(private)} of weights, and the host has {decimal(most)}"
        return f"{self._checkpoint.name} does not fit in host memory: {text}{' with swap' if host.swap else ''}"


def planner_for(
    checkpoint: Checkpoint,
    request: Mapping[str, object],
    part: Part | None,
    tensor_ranks: int,
    loras: Sequence[Lora],
    device_bytes: int | None = None,
) -> Planner:
    """Return the planner for this machine. With `device_bytes`, it plans for so much of a GPU, whatever is free now."""
    machine = Machine.of(checkpoint.options)
    if device_bytes is not None and machine.device and machine.device.type == "cuda":
        machine = replace(machine, free=max(0, device_bytes - context_bytes(machine.device)))
    if any(source.component is None for source in checkpoint.weight_sources):
        checkpoint.replacements  # noqa: B018 (only a file's own header tells which components it replaces)
    return Planner(Footprint(checkpoint, machine.device, request, part, tensor_ranks, loras), machine)


def apply_auto_offload(
    checkpoint: Checkpoint,
    request: Mapping[str, object],
    part: Part | None,
    tensor_ranks: int,
    loras: Sequence[Lora],
    device_bytes: int | None = None,
) -> str | None:
    """Turn on the offload that the model needs here, in the checkpoint's options, or raise ModelError.

    Return a line for the user, if anything was chosen or the model fits badly.
    """
    if not checkpoint.options.auto_offload or not checkpoint.components:
        return None
    machine, sources = Machine.of(checkpoint.options), checkpoint.weight_sources
    if choose_device(checkpoint.options.device).type != "cuda" and not (sources or checkpoint.on_hub):
        files = sum(checkpoint.stored_bytes(name) for name in checkpoint.components)
        if 0 < 4 * files <= machine.free:  # there is no offload to choose, and it fits even after a cast
            return None
    planner = planner_for(checkpoint, request, part, tensor_ranks, loras, device_bytes)
    if (plan := planner.plan()).refusal:
        raise planner.refusal(plan)
    checkpoint.options = plan.options
    return plan.summary if plan.chosen or plan.host_is_short or plan.fits not in ("whole", "bound") else None


def _flags(fields: Iterable[str]) -> str:
    return " ".join("--" + field.replace("_", "-") for field in fields)
