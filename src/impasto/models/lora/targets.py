"""Where each LoRA of a request applies: in every component, in one, or in one stage of a two-stage run."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from impasto.errors import RequestError, suggestion
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for

ALL = "all"
STAGES = ("stage_1", "stage_2")
_EXPERTS = {"high": "transformer", "low": "transformer_2"}  # of a model that has one for each half of the noise levels

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NOISE = re.compile(r"(?:(?<![a-zA-Z])|(?=[HL]))(?i:(high|low)[\W_]?noise)")
_ABBREVIATIONS = {"h": "high", "hn": "high", "l": "low", "ln": "low"}


def known_targets(checkpoint: Checkpoint) -> list[str]:
    components = [*parts_for(checkpoint, "denoiser"), *parts_for(checkpoint, "text encoder")]
    return [ALL, *components, *(STAGES if checkpoint.two_stages else ())]


def settle_targets(checkpoint: Checkpoint, files: Sequence[str], targets: Sequence[str]) -> list[str]:
    """Check the targets that are given. One that is empty becomes the expert that its file is named for, if any."""
    known = known_targets(checkpoint)
    for target in targets:
        if target in STAGES and target not in known:
            raise RequestError(f"is {target}, and this run has one stage; load with upsampler_path", "lora_target")
        if target and target not in known:
            hint = suggestion(target[:100], known, f"give one of {', '.join(known)}")
            raise RequestError(f"this model has no {target[:100]!r}; {hint}", "lora_target")
    if not _has_experts(checkpoint):
        return list(targets)
    return [target or _expert_of(file, files) for file, target in zip(files, targets, strict=True)]


def expert_warnings(checkpoint: Checkpoint, files: Sequence[str], targets: Sequence[str]) -> Iterator[str]:
    """Warnings for LoRAs whose settled targets may put them into an expert that they were not trained for."""
    if not _has_experts(checkpoint):
        return
    experts = [_expert_of(file, files) for file in files]
    is_pair = set(_EXPERTS.values()) <= set(experts)
    for file, target, expert in zip(files, targets, experts, strict=True):
        if is_pair and expert and target != expert:
            yield f"lora_target: is {target} for {file}, which is named as the half of a pair that is for {expert}"
        elif not target and any(word.lower() in _EXPERTS for word in _WORD.findall(PurePath(file).stem)):  # low_poly
            cure = f"give {', '.join(_EXPERTS.values())} or {ALL}"
            yield f"lora_target: {file} goes into both experts, though it may be for high or low noise alone; {cure}"


def _has_experts(checkpoint: Checkpoint) -> bool:
    return all(name in checkpoint.components for name in _EXPERTS.values())


def _expert_of(file: str, others: Sequence[str]) -> str:
    path = PurePath(file)
    words = _WORD.findall(path.stem)
    clues = (
        _NOISE.findall(path.stem),
        [word for word in words if word in ("HIGH", "LOW")],
        [word for word in words[-1:] if word.lower() in _EXPERTS],
        [level for other in others if (level := _level_in_pair(path, PurePath(other)))],
        _NOISE.findall(path.parent.name),  # trainers name the folder, and number the files in it
        [path.parent.name] if path.parent.name.lower() in _EXPERTS else [],
    )
    levels = {level.lower() for level in next(filter(None, clues), [])}
    return _EXPERTS[levels.pop()] if len(levels) == 1 else ""


def _level_in_pair(ours: PurePath, theirs: PurePath) -> str | None:
    """High or low, if one of two files has that word, or its abbreviation, where the other has the opposite."""
    words = [_WORD.findall(f"{path.parent.name} {path.stem}") for path in (ours, theirs)]
    for pair in zip(*words, strict=False):
        first, second = (_ABBREVIATIONS.get(word.lower(), word.lower()) for word in pair)
        if {first, second} == _EXPERTS.keys():
            return first
    return None
