"""Resolves a request's LoRA options to files, scales and targets. None of this needs the model's weights."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import huggingface_hub as hub
import safetensors

from impasto.errors import RequestError, one_line, suggestion
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for
from impasto.models.denoiser_names import EXPERTS, expert_of, may_name_an_expert
from impasto.models.lora.file import PEFT_CONFIG, PEFT_WEIGHTS, LoraFile, peft_config_of
from impasto.models.sources import hub_file, is_hub_id
from impasto.request import LORA_FIELDS, Request

T = TypeVar("T")

MAX_SCALE = 100
# Besides a component's name, a LoRA's target may be every component, or one stage of a two-stage run.
ALL, STAGES = "all", ("stage_1", "stage_2")
_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Lora:
    """The identity of a loadable LoRA: one version of a file, and its target. A rewritten file is another LoRA."""

    file: Path
    stamp: tuple[int, ...]  # the modification times and sizes of the file and of its PEFT config
    component: str | None = None  # None for every component


class LoraChoice(NamedTuple):
    """One LoRA as a request names it: a file, or a hub id with a file's name, and its target."""

    source: str
    weight_name: str = ""
    target: str = ""

    @property
    def path(self) -> str:
        return f"{self.source}/{self.weight_name}" if self.weight_name else self.source

    def lora(self) -> Lora:
        file = _find(self.source, self.weight_name)
        try:
            statuses = [each.stat() for each in (file, peft_config_of(file)) if each]
        except OSError as error:
            raise RequestError(f"cannot read {file} ({one_line(error)}); check the path", "lora_path") from error
        stamp = tuple(number for status in statuses for number in (status.st_mtime_ns, status.st_size))
        return Lora(file, stamp, None if self.target in ("", ALL, *STAGES) else self.target)


def loras_by_stage(request: Request) -> list[dict[Lora, float]]:
    """Return an admitted request's LoRAs and scales: first for the run's first or only stage, then for its second."""
    stages: list[dict[Lora, float]] = [{} for _ in STAGES]
    for choice, scale in zip(lora_choices(request), request.lora_scale or [], strict=True):
        lora = choice.lora()
        for stage, scales in zip(STAGES, stages, strict=True):
            if choice.target == stage or choice.target not in STAGES:
                scales[lora] = scales.get(lora, 0.0) + scale
    return stages


def lora_choices(request: Request) -> list[LoraChoice]:
    sources = request.lora_path or []
    blank = [""] * len(sources)
    return list(map(LoraChoice, sources, request.lora_weight_name or blank, request.lora_target or blank))


class LoraRegistry:
    """Resolves the LoRA options of an engine's requests, using its defaults and the nicknames registered so far."""

    def __init__(self, checkpoint: Checkpoint, defaults: Mapping[str, object]) -> None:
        self._checkpoint = checkpoint
        self._nicknames: dict[str, LoraChoice] = {}
        self._initial: dict[Lora, None] = {}
        self._closed = False
        self._defaults = Request()
        self._defaults = self.admit(Request.parse(defaults))

    @property
    def nicknames(self) -> Mapping[str, LoraChoice]:
        return self._nicknames

    @property
    def targets(self) -> dict[str, str]:
        """The target of each nickname that has one."""
        return {nickname: choice.target for nickname, choice in self._nicknames.items() if choice.target}

    @property
    def initial(self) -> list[Lora]:
        """The LoRAs that were admitted before the model loads, and are loaded with it."""
        return list(self._initial)

    def close(self) -> list[Lora]:
        """Stop collecting initial LoRAs, and return them. A compiled model accepts no others after this."""
        self._closed = True
        return self.initial

    def has_other_nickname(self, nickname: str) -> bool:
        """Tell whether the same LoRA is registered twice for one target, so that no request can take both."""
        same = (choice := self._nicknames[nickname]).lora(), choice.target or ALL
        others = (other for name, other in list(self._nicknames.items()) if name != nickname)
        return any(other.source == choice.source and (other.lora(), other.target or ALL) == same for other in others)

    def forget(self, nickname: str) -> None:
        self._nicknames.pop(nickname, None)

    def for_checkpoint(self, checkpoint: Checkpoint) -> Self:
        """Return this registry, with its nicknames, for a later state of a pipeline in memory."""
        registry = copy.copy(self)
        registry._checkpoint = checkpoint
        if self._initial:
            checkpoint.check_loras()
        return registry

    def admit(self, request: Request) -> Request:
        """Return the request with each LoRA's file, scale and target spelled out, so that any engine reads it alike."""
        chosen = self._choose(request)
        if chosen or not self._checkpoint.objects:  # a pipeline in memory may have PEFT layers
            _refuse_second_scale(request)
        if not chosen:
            for field in LORA_FIELDS[1:]:
                if getattr(request, field):
                    raise RequestError("there is no LoRA to apply it to; give lora_path, or drop it", field)
            return request
        self._checkpoint.check_loras()
        inherits = request.lora_path is None and request.lora_nickname is None
        scales = request.lora_scale or (self._defaults.lora_scale if inherits else None) or [1.0]
        scales = _one_each(scales * len(chosen) if len(scales) == 1 else scales, len(chosen), "lora_scale")
        if max(map(abs, scales)) > MAX_SCALE:
            raise RequestError(f"is outside the limits of -{MAX_SCALE} and {MAX_SCALE}; 1 is usual", "lora_scale")
        targets = _one_each(request.lora_target or [""] * len(chosen), len(chosen), "lora_target")
        targets = [target or choice.target for target, choice in zip(targets, chosen, strict=True)]
        targets = _resolve_targets(self._checkpoint, [choice.path for choice in chosen], targets)
        chosen = [choice._replace(target=target) for choice, target in zip(chosen, targets, strict=True)]
        self._check(chosen)
        names = [choice.weight_name for choice in chosen]
        admitted = request.but(
            lora_path=[choice.source for choice in chosen],
            lora_weight_name=names if any(names) else None,
            lora_scale=scales,
            lora_target=targets if any(targets) else None,
            lora_nickname=None,
        )
        if request.lora_path and request.lora_nickname:
            nicknames = _one_each(request.lora_nickname, len(chosen), "lora_nickname")
            if len(set(nicknames)) < len(nicknames):
                raise RequestError("gives two LoRAs one name; change one", "lora_nickname")
            self._nicknames.update(zip(nicknames, chosen, strict=True))
        return admitted

    def _choose(self, request: Request) -> list[LoraChoice]:
        if request.lora_path == []:
            return []
        if request.lora_path:
            if not parts_for(self._checkpoint, "denoiser"):
                raise RequestError(f"{self._checkpoint.name} has no denoiser that takes a LoRA; drop it", "lora_path")
            names = request.lora_weight_name or [""] * len(request.lora_path)
            names = _one_each(names, len(request.lora_path), "lora_weight_name")
            return list(map(_resolve_source, request.lora_path, names))
        if request.lora_weight_name:
            raise RequestError("names a file within lora_path; give that too", "lora_weight_name")
        if request.lora_nickname is not None:
            return list(map(self._named, request.lora_nickname))
        return lora_choices(self._defaults)

    def _named(self, nickname: str) -> LoraChoice:
        if nickname not in self._nicknames:
            hint = suggestion(nickname, list(self._nicknames), "give it once together with lora_path")
            raise RequestError(f"no LoRA is named {nickname}; {hint}", "lora_nickname")
        return self._nicknames[nickname]

    def _check(self, chosen: list[LoraChoice]) -> None:
        loras = [choice.lora() for choice in chosen]
        if len({(lora, choice.target or ALL) for lora, choice in zip(loras, chosen, strict=True)}) < len(chosen):
            raise RequestError("names one LoRA twice; give it once, with the sum of the scales", "lora_path")
        for lora in loras:
            if not self._closed:
                self._initial[lora] = None
            elif (option := self._checkpoint.options.compiling_option) and lora not in self._initial:
                remedy = f"load the model again with it in lora_path, or drop {option}"
                which = f"{lora.file} for {lora.component}" if lora.component else lora.file
                cause = f"{which} was not compiled in, and a compiled model takes no new LoRA"
                raise RequestError(f"{cause}; {remedy}", "lora_path")


def known_targets(checkpoint: Checkpoint) -> list[str]:
    """Return the values that `lora_target` may have for this model."""
    components = [*parts_for(checkpoint, "denoiser"), *parts_for(checkpoint, "text encoder")]
    return [ALL, *components, *(STAGES if checkpoint.two_stages else ())]


def _resolve_targets(checkpoint: Checkpoint, files: Sequence[str], targets: Sequence[str]) -> list[str]:
    """Validate the targets. An empty one becomes the expert that its file is named for, if any."""
    known = known_targets(checkpoint)
    for target in targets:
        if target in STAGES and target not in known:
            raise RequestError(f"is {target}, and this run has one stage; load with upsampler_path", "lora_target")
        if target and target not in known:
            hint = suggestion(target[:100], known, f"give one of {', '.join(known)}")
            raise RequestError(f"this model has no {target[:100]!r}; {hint}", "lora_target")
    if not _has_experts(checkpoint):
        return list(targets)
    return [target or expert_of(file, files) for file, target in zip(files, targets, strict=True)]


def target_warnings(checkpoint: Checkpoint, request: Request) -> list[str]:
    """Warn about each LoRA that may be applied to the wrong one of the high-noise and low-noise denoisers."""
    choices = lora_choices(request) if _has_experts(checkpoint) else []
    experts = [expert_of(choice.path, [each.path for each in choices]) for choice in choices]
    is_pair, warnings = set(EXPERTS.values()) <= set(experts), []
    for choice, expert in zip(choices, experts, strict=True):
        file, target = choice.path, choice.target
        if is_pair and expert and target != expert:
            warnings.append(f"is {target} for {file}, which is named as the half of a pair that is for {expert}")
        elif not target and may_name_an_expert(file):
            remedy = f"give {', '.join(EXPERTS.values())} or {ALL}"
            warnings.append(f"{file} goes into both experts, though it may be for high or low noise alone; {remedy}")
    return [f"lora_target: {warning}" for warning in warnings]


def _has_experts(checkpoint: Checkpoint) -> bool:
    return all(name in checkpoint.components for name in EXPERTS.values())


def _one_each(values: list[T], count: int, field: str) -> list[T]:
    if len(values) != count:
        raise RequestError(f"has {len(values)} for {count} LoRAs; give one for each", field)
    return values


def _refuse_second_scale(request: Request) -> None:
    """Refuse a scale in attention kwargs. Diffusers applies it only to PEFT layers, so it would do nothing here."""
    for key, value in (request.diffusers_kwargs or {}).items():
        if key.endswith("attention_kwargs") and isinstance(value, Mapping) and "scale" in value:
            raise RequestError(f"the scale in {key} is a LoRA's; give lora_scale instead", "diffusers_kwargs")


def _resolve_source(source: str, name: str) -> LoraChoice:
    """Resolve a source to a local file, or to a hub id and a file name. Download the file, and validate its header."""
    given, path = source, Path(os.path.expanduser(source))
    if not name and source.endswith(_SUFFIX):
        source, name = hub_file(source) or (source, name)
    if os.path.isfile(path):
        if name:
            raise RequestError(f"is for a folder or hub id, and {source} is a file; leave it empty", "lora_weight_name")
        source = os.path.abspath(path)
    elif source and os.path.isdir(path):
        source, name = os.path.abspath(path / (name or _only_file(source, os.listdir(path)))), ""
    elif is_hub_id(source) and not source.endswith(_SUFFIX):
        try:
            name = name or _only_file(source, hub.list_repo_files(source))
            if name.endswith(_SUFFIX):
                hub.hf_hub_download(source, name)
            if os.path.basename(name) == PEFT_WEIGHTS:
                with suppress(hub.errors.EntryNotFoundError):
                    hub.hf_hub_download(source, name.removesuffix(PEFT_WEIGHTS) + PEFT_CONFIG)
        except RequestError:
            raise
        except Exception as error:
            remedy = "give a file, a folder, or a hub id that you can reach"
            raise RequestError(f"cannot get {given} ({one_line(error, 200)}); {remedy}", "lora_path") from error
    else:
        raise RequestError(f"{source!r} is not a file, folder or hub id; check the path", "lora_path")
    if not (name or source).endswith(_SUFFIX):
        raise RequestError(f"{name or source} is not a {_SUFFIX} file; convert it to one", "lora_path")
    read_header(_find(source, name))
    return LoraChoice(source, name)


def _only_file(source: str, files: list[str]) -> str:
    found = sorted(file for file in files if file.endswith(_SUFFIX))
    if not found:
        raise RequestError(f"{source} holds no {_SUFFIX} file; check the path", "lora_path")
    if len(found) > 1:
        raise RequestError(f"{source} holds {one_line(', '.join(found), 200)}; name one", "lora_weight_name")
    return found[0]


def _find(source: str, name: str) -> Path:
    try:
        return Path(hub.hf_hub_download(source, name, local_files_only=True) if name else source)
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read {name} ({one_line(error)}); check the path", "lora_path") from error


def read_header(file: Path) -> LoraFile:
    try:
        return LoraFile(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise RequestError(f"cannot read {file} ({one_line(error)}); check the file", "lora_path") from error
    except ValueError as error:
        raise RequestError(f"cannot use {file}: {one_line(error, 400)}; give another LoRA", "lora_path") from error
