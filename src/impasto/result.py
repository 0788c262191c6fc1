"""`Result`, the outputs of a finished request."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.media.formats import OutputKind, companion, numbered, saved_kind, with_format
from impasto.media.tensors import write_tensors
from impasto.media.write import Audio, Video, write_clip, write_image
from impasto.request import Request, storable

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Result:
    """A request's outputs. `images`, `frames` and `audio` each have one entry per output, or are empty."""

    images: list[Image.Image] = field(repr=False)
    frames: list[NDArray[np.uint8]] = field(repr=False)  # time x height x width x 3
    audio: list[NDArray[np.float32]] = field(repr=False)  # channels x samples
    latents: "list[torch.Tensor]" = field(repr=False)  # in place of the media, for output_type="latent"
    audio_latents: "list[torch.Tensor]" = field(repr=False)
    # For depth maps, HDR video and the like: the pipeline's arrays by name, of which the 8-bit media are a view.
    floats: list[dict[str, NDArray[np.float32]]] = field(default_factory=list, repr=False)
    fps: float | None
    sample_rate: int | None
    request: Request  # resolved: defaults filled in, and the size as delivered
    requests: list[Request] = field(repr=False)  # for each output, the request that reproduces it alone
    model: dict[str, Any]  # the load options that affect the output
    metrics: dict[str, Any] = field(repr=False)
    warnings: list[str]
    defaults: dict[str, str] = field(default_factory=dict, repr=False)  # the source of each value that was not given

    @property
    def seeds(self) -> list[int]:
        return [request.seed for request in self.requests if request.seed is not None]

    @property
    def kind(self) -> OutputKind:
        if self.frames:
            return "video with sound" if self.audio else "video"
        return "sound" if self.audio else "picture"

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write every output in the format of the extension, and return the files. Several are numbered from 0."""
        count = len(self.requests)
        return [file for i in range(count) for file in self.save_output(i, numbered(Path(path), i, count))]

    def save_output(self, index: int, path: str | os.PathLike[str]) -> list[Path]:
        """Write one output. A track that the format cannot hold goes into a second file of the same stem."""
        kind = saved_kind(self.kind, self.request, bool(self.floats)) or self.kind
        path = with_format(Path(os.path.expanduser(path)), kind)
        record = self.model | storable(self.requests[index])
        if path.suffix.lower() == ".safetensors":
            tracks = {"latents": self.latents, "audio_latents": self.audio_latents}
            latents = {name: track[index] for name, track in tracks.items() if track}
            write_tensors(path, latents or self.floats[index], record)
            return [path]
        if self.kind == "picture":
            write_image(path, self.images[index], record)
            return [path]
        video = Video(self.frames[index], self.fps) if self.frames and self.fps else None
        audio = Audio(self.audio[index], self.sample_rate) if self.audio and self.sample_rate else None
        files = [path]
        if video and audio and (second := companion(path)):
            files.append(second)
        for file in files:
            write_clip(file, video, audio, record)
        return files
