"""Fits the model's loading to the rows that are left: its offload, and the warm-up of a compiled model."""

import math

from impasto.batch.check import Batch
from impasto.engine.processor import RequestProcessor
from impasto.models.lora.adapters import MAX_LOADED
from impasto.models.memory.footprint import Footprint
from impasto.request import Request, warmup_for

_SIDES = ("height", "width", "num_frames")


def prepare_loading(processor: RequestProcessor, batch: Batch) -> str | None:
    """Warm up with the most common kind of row, and offload for the largest. Return a line for the user, if any."""
    checkpoint = processor.checkpoint
    if checkpoint.options.compiling_option and checkpoint.options.warmup_request is None:
        warmup = warmup_for(max(batch.groups, key=len)[0].row.values, is_only_request=True)
        checkpoint.options = checkpoint.options.model_copy(update={"warmup_request": warmup})
    shapes = [group[0].shape for group in batch.groups]
    largest = _largest(processor, [dict(shape.size) for shape in shapes])
    loras = sorted({lora for shape in shapes for lora in shape.loras}, key=lambda lora: -lora.file.stat().st_size)
    held = loras[:MAX_LOADED]  # the most that are in memory at once, unless they are compiled in
    return processor.choose_offload(largest, loras=list(dict.fromkeys([*processor.loras.initial, *held])))


def _largest(processor: RequestProcessor, sizes: list[dict[str, float]]) -> Request:
    checkpoint, default = processor.checkpoint, None
    if checkpoint.components and len({frozenset(size) for size in sizes}) > 1:  # only some rows give a side
        default = Footprint(checkpoint, checkpoint.device, {}).size
    sides = (default.height, default.width, default.frames) if default else (1, 1, 1)
    return Request.parse(max(sizes, key=lambda size: math.prod(map(size.get, _SIDES, sides))))
