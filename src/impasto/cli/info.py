"""`impasto info MODEL`."""

from collections.abc import Iterator
from typing import Any

import torch
from rich.filesize import decimal

from impasto.cli.flags import flag
from impasto.cli.terminal import table, terminal
from impasto.engine.engine import open_model
from impasto.external.checkpoint import ExternalCheckpoint
from impasto.models.checkpoint import Checkpoint
from impasto.models.devices import choose_device, free_bytes
from impasto.models.memory.footprint import WEIGHTS_SHARE, Footprint
from impasto.models.sampling.guidance import ignored_fields
from impasto.models.sampling.signature import REQUIRED, signature_of
from impasto.options import InfoOptions, ModelOptions
from impasto.parallel.split import Split
from impasto.request import Request

_SET_BY_THE_ENGINE = ("generator", "output_type", "return_dict")


def run_info(options: ModelOptions, machine: InfoOptions) -> None:
    with terminal() as screen:
        admission = open_model(options.given())
        checkpoint, device = admission.checkpoint, choose_device(admission.checkpoint.options.device)
        sections = (_summary(checkpoint, admission.split), _parameters(checkpoint), _memory(checkpoint, device))
        screen.result("\n\n".join("\n".join(lines) for lines in sections))


def _summary(checkpoint: Checkpoint, split: Split) -> Iterator[str]:
    signature = signature_of(checkpoint.pipeline_class)
    kinds = {"picture": "pictures", None: "an output that its class does not state"}
    yield f"{checkpoint.name} makes {kinds.get(signature.kind, signature.kind)}."
    yield f"It is a {signature.name}" + (f" with a {checkpoint.scheduler[0]}." if checkpoint.scheduler[0] else ".")
    for field, mask in (("image_path", False), ("mask_path", True)):
        if (sibling := signature.for_inputs(True, mask)) is not signature and not checkpoint.family.text_only:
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
    shown = {field: _shown(value) for field, value in defaults.items()}
    shown |= {field: "ignored by these weights" for field in ignored_fields(signature, checkpoint) if field in shown}
    yield from table([(flag(field), text) for field, text in shown.items()])
    others = [
        name if value is None else f"{name}={_shown(value)}"
        for name, value in signature.defaults.items()
        if name not in (*names.values(), *_SET_BY_THE_ENGINE)
    ]
    if others:
        yield f"In --diffusers-kwargs: {', '.join(others)}"


def _memory(checkpoint: Checkpoint, device: torch.device) -> Iterator[str]:
    if isinstance(checkpoint, ExternalCheckpoint):
        size = decimal(sum(file.stat().st_size for file in checkpoint.files))
        yield f"Its files are {size} on disk, and {device} has {decimal(free_bytes(device))} free."
        return
    options, footprint, free = checkpoint.options, Footprint(checkpoint, device), free_bytes(device)
    rows = [("", "values", "precision", "size")]
    for part in footprint.parts:
        precision = (part.role == "denoiser" and options.quantization) or footprint.precision(part, options)
        rows.append((part.name, f"{part.values:,}", precision, decimal(footprint.size(part, options))))
    yield "Weights:"
    yield from table(rows)
    if unknown := footprint.unknown + ["the upsampler"] * checkpoint.two_stages:
        yield f"Not counted, as they cannot be measured without loading: {', '.join(unknown)}."
    yield f"They need {decimal(footprint.peak(options))} on {device}, which has {decimal(free)} free."
    room = f"with {1 - WEIGHTS_SHARE:.0%} left for activations"
    if (changes := footprint.fitting(options, free)) is None:
        yield f"No flags make them fit {room}; use a larger device, or a GGUF file in --transformer-weights-path."
    elif not changes and unknown:
        yield "Whether the whole model fits is not known."
    elif not changes:
        yield f"They fit, {room}."
    else:
        flags = " ".join(flag(field) if value is True else f"{flag(field)} {value}" for field, value in changes.items())
        effect = "keeps" if all(value is True for value in changes.values()) else "changes"
        yield f"To fit {room}, add: {flags}"
        yield f"That needs {decimal(footprint.peak(options.model_copy(update=changes)))}, and {effect} the output."


def _shown(value: Any) -> str:
    text = "required" if value is REQUIRED else "-" if value is None else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
