"""What a job needs in order to keep checkpoints, and to resume from those of an earlier attempt."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import diffusers
import torch

from impasto.models.checkpoint import Checkpoint
from impasto.models.lora.file import peft_config_of
from impasto.models.lora.registry import Lora, loras_by_stage
from impasto.options import RECORDED
from impasto.request import Request, storable
from impasto.version import __version__


@dataclass(frozen=True)
class JobLog:
    """The link between a job and whatever stores its checkpoints. Each output has a list of them.

    The callbacks run on the engine thread, and must not block.
    """

    identity: str  # from `identity_of`
    write: Callable[[int, int, bytes], None]  # given an output, an index and the bytes; later ones are then void
    max_bytes: int  # for each output
    saved: Mapping[int, Sequence[bytes]] | None = None  # by output, or None if no earlier attempt had begun
    on_resumed: Callable[[int], None] = lambda step: None
    group_seconds: float = 0  # calls within this time may share a checkpoint


def identity_of(checkpoint: Checkpoint, request: Request) -> str:
    """Hash all that decides a denoiser's outputs, apart from its arguments. This reads the LoRAs' files, once each."""
    loras = [[(_contents(lora), lora.component, scale) for lora, scale in s.items()] for s in loras_by_stage(request)]
    asked = {field: value for field, value in storable(request).items() if not field.startswith("lora_")}
    options = {field: storable(getattr(checkpoint.options, field)) for field in RECORDED}
    versions = __version__, torch.__version__, diffusers.__version__
    model = checkpoint.fingerprint, storable(checkpoint.index)  # which may say when a second denoiser takes over
    described = json.dumps([versions, model, options, asked, loras], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:16]


@functools.lru_cache(256)
def _contents(lora: Lora) -> str:
    """A file's path and time differ between the machines of a cluster."""
    digest = hashlib.sha256()
    for path in filter(None, (lora.file, peft_config_of(lora.file))):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
