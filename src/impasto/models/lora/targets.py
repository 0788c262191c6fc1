"""Where each LoRA of a request applies: in every component, in one, or in one stage of a two-stage run."""

from collections.abc import Iterator, Sequence

from impasto.errors import RequestError, suggestion
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for
from impasto.models.denoiser_names import EXPERTS, expert_of, may_name_an_expert

ALL = "all"
STAGES = ("stage_1", "stage_2")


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
    return [target or expert_of(file, files) for file, target in zip(files, targets, strict=True)]


def expert_warnings(checkpoint: Checkpoint, files: Sequence[str], targets: Sequence[str]) -> Iterator[str]:
    """Warnings for LoRAs whose settled targets may put them into an expert that they were not trained for."""
    if not _has_experts(checkpoint):
        return
    experts = [expert_of(file, files) for file in files]
    is_pair = set(EXPERTS.values()) <= set(experts)
    for file, target, expert in zip(files, targets, experts, strict=True):
        if is_pair and expert and target != expert:
            yield f"lora_target: is {target} for {file}, which is named as the half of a pair that is for {expert}"
        elif not target and may_name_an_expert(file):
            cure = f"give {', '.join(EXPERTS.values())} or {ALL}"
            yield f"lora_target: {file} goes into both experts, though it may be for high or low noise alone; {cure}"


def _has_experts(checkpoint: Checkpoint) -> bool:
    return all(name in checkpoint.components for name in EXPERTS.values())
