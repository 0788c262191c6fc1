"""The interface that an adapter implements, so that the engine can run a model that is not a diffusers pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image

from impasto.options import Precision

Scheduler = TypeVar("Scheduler")


@dataclass(frozen=True)
class Setup:
    """The argument of an adapter's constructor, which says what to load and where to put it."""

    folder: Path  # the model's files, from --model-path
    device: torch.device
    dtype: torch.dtype  # from --dit-precision, or else the first of the adapter's `precisions`
    device_map: str  # for transformers' `from_pretrained`: "auto" with --device auto on CUDA, and else `device`


@dataclass
class Pictures:
    """The return value of an adapter's `__call__`."""

    images: list[Image | NDArray[np.floating]]  # arrays are height x width x 3, with values from 0 to 1


class ExternalModel(ABC):
    """The base class of an adapter, which runs a model's own code in the engine.

    docs/reference/external.md has an example.

    A subclass implements `recognizes`, `__init__` and `__call__`. `__call__` makes one output. It names its arguments
    as a diffusers pipeline does (`prompt`, `generator`, `height`, ...), and is annotated to return `Pictures`.

    The engine calls a shallow copy of the adapter for each output, with `denoiser`, `follow` and `pause` replaced by
    its hooks. Requests interleave at calls of `denoiser` and `pause`, so keep a request's state in locals or on
    `self`, never on the shared network.
    """

    files: ClassVar[Sequence[str]] = ("*.safetensors",)  # globs that must each match a file in the model's folder
    hub_id: ClassVar[str | None] = None  # the Hugging Face repository with those files, for error messages
    code_file: ClassVar[str | None] = None  # a file that --code-path must contain, if the adapter imports upstream code
    code_source: ClassVar[str] = "the upstream code"  # where to get that code, for error messages
    requires: ClassVar[Sequence[str]] = ()  # pip requirements, which are checked before loading
    precisions: ClassVar[Sequence[Precision]] = ("fp32", "bf16", "fp16")  # for --dit-precision, the default first
    size_step: ClassVar[int] = 1  # height and width must be multiples of this

    denoiser: torch.nn.Module  # must return only tensors. Each call counts as denoising, and a cache may skip it
    blocks: torch.nn.ModuleList | None = None  # the blocks inside `denoiser` that the block cache may skip
    __call__: Callable[..., Pictures]

    @classmethod
    @abstractmethod
    def recognizes(cls, folder: Path) -> bool:
        """Return whether a folder holds this model. Read only its configuration files."""

    @classmethod
    def defaults(cls, folder: Path) -> Mapping[str, object]:
        """Return the defaults that the folder sets for request fields, such as `num_inference_steps`."""
        return {}

    @abstractmethod
    def __init__(self, setup: Setup) -> None:
        """Load the weights, and set `denoiser` and `blocks`. Import upstream code here: --code-path is on sys.path."""

    def follow(self, scheduler: Scheduler) -> Scheduler:
        """Return a hooked scheduler to step in place of this one, so that progress, previews and caches work.

        It needs `timesteps`, and a `step(output, timestep, sample)` whose result starts with the next sample.
        """
        return scheduler

    def pause(self) -> None:  # noqa: B027 (outside an engine there is nothing to do)
        """Let other jobs run, and end this one if it was cancelled. Call it during long work that is not denoising."""
