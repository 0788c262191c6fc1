"""`impasto info MODEL`, which describes a model's output, parameters and memory needs without loading weights."""

from collections.abc import Iterator
from typing import Any

from rich.filesize import decimal

from impasto.cli.flags import flag
from impasto.cli.terminal import table, terminal
from impasto.distributed.dims import ParallelDims
from impasto.engine.open_model import open_model
from impasto.engine.processor import RequestProcessor
from impasto.external.checkpoint import ExternalCheckpoint
from impasto.media.formats import KIND_NAMES
from impasto.models.checkpoint import Checkpoint
from impasto.models.memory.footprint import Footprint
from impasto.models.memory.planner import Machine, MemoryPlan, Planner
from impasto.models.sampling.checks import ignored_fields
from impasto.models.sampling.media_arguments import MediaArgument, field_types, media_arguments
from impasto.models.sampling.siblings import pipeline_for
from impasto.models.sampling.signature import REQUIRED, signature_of
from impasto.models.transforms.quantization import FIELDS
from impasto.options import InfoOptions, ModelOptions
from impasto.request import LORA_FIELDS, MEDIA_FIELDS, Request

_SET_BY_THE_ENGINE = ("generator", "output_type", "return_dict")


def run_info(options: ModelOptions, given: InfoOptions, request: Request) -> None:
    with terminal() as screen:
        loras = {field: value for field, value in request.given().items() if field in LORA_FIELDS}
        processor = open_model(options.given() | loras, for_another_gpu=bool(given.device_memory))
        checkpoint = processor.checkpoint
        machine = Machine.of(checkpoint.options, given.device_memory, given.host_memory)
        memory = _memory(processor, machine, request)
        sections = (_summary(checkpoint, processor.dims), _parameters(checkpoint), memory)
        screen.warn()
        screen.result("\n\n".join("\n".join(lines) for lines in sections))


def _summary(checkpoint: Checkpoint, split: ParallelDims) -> Iterator[str]:
    signature = signature_of(checkpoint.pipeline_class)
    kind = KIND_NAMES[signature.kind] if signature.kind else "an output that its class does not state"
    yield f"{checkpoint.name} makes {kind}."
    yield f"It is a {signature.name}" + (f" with a {checkpoint.scheduler[0]}." if checkpoint.scheduler[0] else ".")
    if (plain := pipeline_for(checkpoint, [])) is not signature:
        yield f"With no input it runs as a {plain.name}."
    for field in MEDIA_FIELDS:
        given = ["image_path", field] if field == "mask_path" else [field]
        if (sibling := pipeline_for(checkpoint, given)) not in (signature, plain):
            yield f"With {flag(field)} it runs as a {sibling.name}."
    if split.ranks > 1:
        yield f"On {split.ranks} ranks it runs with {split}. The weights below are rank 0's, before any slicing."


def _parameters(checkpoint: Checkpoint) -> Iterator[str]:
    signature = signature_of(checkpoint.pipeline_class)
    names = {field: name for field in Request.model_fields if (name := signature.parameter(field))}
    defaults = {field: checkpoint.defaults.get(field, signature.defaults[name]) for field, name in names.items()}
    if signature.kind in ("video", "video with sound") and defaults.get("fps") is None:
        defaults["fps"] = checkpoint.family.fps
    yield "Parameters and defaults (a dash leaves it to the pipeline):"
    shown = {field: _format_default(value) for field, value in defaults.items()}
    shown |= {field: "ignored by these weights" for field in ignored_fields(signature, checkpoint) if field in shown}
    media = media_arguments(signature)
    shown |= {field: _describe(media[name]) for field, name in names.items() if name in media}
    yield from table([(flag(field), text) for field, text in shown.items()])
    files = {name: each for name, each in media.items() if name not in names.values() or each.conditions}
    if rows := [(name, _describe(each)) for name, each in files.items() if each.kind != "tensor" or each.is_required]:
        yield "Other media, as --media NAME=FILE or in --diffusers-kwargs:"
        yield from table(rows)
    others = [
        name if value is None else f"{name}={_format_default(value)}"
        for name, value in signature.defaults.items()
        if name not in (*names.values(), *_SET_BY_THE_ENGINE, *dict(rows))
    ]
    if others:
        yield f"In --diffusers-kwargs: {', '.join(others)}"


def _describe(argument: MediaArgument) -> str:
    shapes = " or ".join("{" + ", ".join(field_types(condition)) + "}" for condition in argument.conditions)
    return f"{'required' if argument.is_required else ''} {argument.kind} {shapes}".strip()


def _memory(processor: RequestProcessor, machine: Machine, request: Request) -> Iterator[str]:
    checkpoint = processor.checkpoint
    if isinstance(checkpoint, ExternalCheckpoint):
        size = decimal(sum(file.stat().st_size for file in checkpoint.files))
        yield f"Its files are {size} on disk, and {machine.name} has {decimal(machine.free)} free."
        return
    footprint = Footprint(
        checkpoint, machine.device, request.given(), None, processor.dims.tensor, processor.loras.initial
    )
    planner = Planner(footprint, machine)
    yield "Memory" + (f" at {footprint.size}:" if footprint.size else ":")
    yield from table(list(_components(footprint, checkpoint.options)))
    if loras := sum(weights.loras for weights in footprint.weights(checkpoint.options)):
        yield f"The weights include {decimal(loras)} of LoRAs."
    extras = {"the upsampler": checkpoint.options.upsampler_path, "the tiny decoder": checkpoint.options.tiny_decoder}
    if unknown := [*footprint.unknown, *(name for name, path in extras.items() if path)]:
        yield f"Not counted, as they cannot be measured without loading: {', '.join(unknown)}."
    plan = planner.plan(measure=True)
    yield f"{plan.refusal}." if plan.refusal else plan.summary
    if _fits(plan):
        yield "Whether the whole model fits is not known." if unknown else "It fits."
        return
    for changes in _memory_savings(checkpoint, footprint):
        if _fits(other := planner.plan(measure=True, **changes)):
            flags = " ".join(f"{flag(field)} {str(value).lower()}" for field, value in changes.items())
            yield f"To fit, add: {flags}"
            effect = "keeps" if changes.keys() == {"auto_offload"} else "changes"
            yield f"That needs about {decimal(other.device_bytes)}, and {effect} the output."
            return
    yield "No flags make it fit; use a smaller output, a larger machine, or 4-bit weight files."


def _components(footprint: Footprint, options: ModelOptions) -> Iterator[tuple[str, ...]]:
    yield "", "values", "precision", "weights", "activations"
    for weights in (components := footprint.weights(options)):
        method = getattr(options, FIELDS[weights.role]) if weights.role in FIELDS else None
        precision = (method or "quantized") if weights.is_quantized else weights.precision
        peak = footprint.activations(weights, "whole")
        yield weights.name, f"{weights.values:,}", precision, decimal(weights.size), decimal(peak) if peak else "-"
    values, size = sum(each.values for each in components), sum(each.size for each in components)
    yield "total", f"{values:,}", "", decimal(size), ""


def _fits(plan: MemoryPlan) -> bool:
    return plan.fits in ("whole", "tiled") and not (plan.refusal or plan.host_is_short)


def _memory_savings(checkpoint: Checkpoint, footprint: Footprint) -> Iterator[dict[str, Any]]:
    """Yield growing sets of options that save memory, starting with those that change the output least."""
    options = checkpoint.options
    weights, changes = footprint.weights(options), dict[str, object]()
    steps: list[dict[str, object]] = []
    if footprint.has_own_memory and not options.auto_offload:
        steps.append({"auto_offload": True})
    is_fp32 = any(each.role == "denoiser" and each.precision == "fp32" for each in weights)
    if is_fp32 and not options.dit_precision and checkpoint.family.takes_bf16:
        steps.append({"dit_precision": "bf16"})
    for role, field in FIELDS.items():
        members = [each for each in weights if each.role == role]
        if members and not getattr(options, field) and not any(each.is_quantized for each in members):
            steps.append({field: "int8"})
    for step in steps:
        yield (changes := changes | step)


def _format_default(value: object) -> str:
    text = "required" if value is REQUIRED else "-" if value is None else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
