"""What an adapter implements, so that a model which is no diffusers pipeline runs in the engine like one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch

from impasto.options import Precision

Scheduler = TypeVar("Scheduler")


@dataclass(frozen=True)
class Setup:
    folder: Path
    device: torch.device
    dtype: torch.dtype
    device_map: str  # for transformers: "auto" where the user left the choice of GPU open, and otherwise the device


@dataclass
class Pictures:
    images: list[Any]  # PIL images, or arrays of height x width x 3 from 0 to 1


class ExternalModel(ABC):
    """An adapter. Each request is a call of a shallow copy, in which `denoiser`, `follow` and `pause` are the engine's.

    `__call__` names the arguments that it takes as a pipeline does, and is annotated to return `Pictures`.
    """

    files: ClassVar[Sequence[str]] = ("*.safetensors",)  # patterns that must each match a file of the model's folder
    hub_id: ClassVar[str | None] = None  # where those files are published
    code_file: ClassVar[str | None] = None  # a file of the makers' checkout, if the adapter imports from one
    code_source: ClassVar[str] = "the makers' code"
    requires: ClassVar[Sequence[str]] = ()  # as pip spells them
    precisions: ClassVar[Sequence[Precision]] = ("fp32", "bf16", "fp16")  # the first is the default
    size_step: ClassVar[int] = 1  # height and width are multiples of this

    denoiser: torch.nn.Module  # calls through this attribute are denoising, and return only tensors
    blocks: torch.nn.ModuleList | None = None  # the stack for the block cache, anywhere inside the denoiser
    __call__: Callable[..., Any]

    @classmethod
    @abstractmethod
    def recognizes(cls, folder: Path) -> bool:
        """Whether the folder is of this model, going by its configuration files."""

    @classmethod
    def defaults(cls, folder: Path) -> Mapping[str, Any]:
        """Request fields whose defaults the folder sets."""
        return {}

    @abstractmethod
    def __init__(self, setup: Setup) -> None:
        """Load the weights onto the device, and set `denoiser` and `blocks`."""

    def follow(self, scheduler: Scheduler) -> Scheduler:
        """Let the engine see a request's own scheduler, which has `timesteps` and `step(output, timestep, sample)`."""
        return scheduler

    def pause(self) -> None:  # noqa: B027 (outside an engine there is nothing to do)
        """Between pieces of long work that is not denoising: other jobs take a turn, and a cancelled one ends."""
