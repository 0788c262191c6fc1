"""The nested parts of a graph's schema: `StageConfig` and small groups of settings. See docs/reference/graphs.md."""

import os
import re
import sys
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from impasto.utils.schema import Float, Int, Schema, Texts, UserPath


def _import_path(value: object) -> str:
    """Validate a hook, converting a top-level function to its import path."""
    if callable(value) and hasattr(value, "__qualname__"):
        module = _main_module() if value.__module__ == "__main__" else value.__module__
        if not module or "<" in value.__qualname__:
            remedy = "define it at the top level of a file with a name like my_stages.py"
            raise ValueError(f"other processes cannot import {value.__qualname__}; {remedy}")
        return f"{module}.{value.__qualname__}"
    if not isinstance(value, str) or not re.fullmatch(r"\w+(\.\w+)*[.:]\w+(\.\w+)*", value):
        raise ValueError(f"{value!r} is not an import path; write it like my_module.my_function")
    return value


def _main_module() -> str | None:
    """Return the name by which another process can import the running script, if there is one."""
    main = sys.modules["__main__"]
    if main.__spec__:
        return None if main.__spec__.name == "__main__" else main.__spec__.name
    name = os.path.basename(getattr(main, "__file__", "")).removesuffix(".py")
    return name if name.isidentifier() and getattr(main, "__file__", "").endswith(".py") else None


def _validate_name(value: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", value):
        raise ValueError(f"{value!r} is not a name; use letters, digits, dots, dashes and underscores")
    return value


def _serializable(value: object) -> object:
    if isinstance(value, dict):
        return {_serializable(key): _serializable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_serializable(item) for item in value]
    if value is None or isinstance(value, str | int | float | bytes):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise ValueError(f"a {type(value).__name__} cannot go to a stage's process; give text, numbers, lists and maps")


def _distinct(values: list[object]) -> list[object]:
    if duplicates := [value for value, count in Counter(values).items() if count > 1]:
        raise ValueError(f"lists {duplicates[0]} twice; drop one")
    return values


Hook = Annotated[str, BeforeValidator(_import_path)]
Name = Annotated[str, AfterValidator(_validate_name)]
Names = Annotated[Texts, AfterValidator(_distinct)]
Arguments = Annotated[dict[str, Any], AfterValidator(_serializable)]
Index = Annotated[Int, Field(ge=0)]
Media = Annotated[frozenset[Literal["text", "image", "audio", "video"]], PlainSerializer(sorted)]
Tasks = Annotated[frozenset[Literal["chat", "speech", "transcribe"]], PlainSerializer(sorted)]


class Capabilities(Schema):
    """The tasks, media and voices that a graph supports, which tell the server what requests to accept."""

    tasks: Tasks = frozenset()  # the values of `Conversation.task` that it accepts
    inputs: Media = frozenset()
    outputs: Media = frozenset()
    voices: Names = Field(default_factory=list)
    takes_uploaded_voices: bool = False
    requires_uploaded_voice: bool = False  # a named voice must be one that was uploaded

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if self.requires_uploaded_voice and not self.takes_uploaded_voices:
            raise ValueError("requires_uploaded_voice needs takes_uploaded_voices; set both")
        return self


class Placement(Schema):
    """Limits on how stages may share a GPU."""

    max_total_gpu_memory_fraction_per_gpu: Float = Field(default=1.0, gt=0, le=1)
    require_memory_fraction_for_colocation: bool = True


class Endpoints(Schema):
    """Where a graph creates the folder for its Unix sockets."""

    base_path: UserPath | None = None


class Resources(Schema):
    """A stage's share of its GPU's VRAM."""

    total_gpu_memory_fraction: Float | None = Field(default=None, gt=0, le=1)


class ServerArgs(Schema):
    """The SGLang server argument that a stage supports: the memory fraction for weights and KV cache."""

    mem_fraction_static: Float | None = Field(default=None, gt=0, lt=1)


class Runtime(Schema):
    """A stage's resource limits, and values that `runtime_arg_map` passes to its factory."""

    resources: Resources = Resources()
    max_seq_len: Int | None = Field(default=None, gt=0)
    video_fps: Float | None = Field(default=None, gt=0)
    sglang_server_args: ServerArgs = ServerArgs()


class Parallelism(Schema):
    """A stage's parallel sizes. `tp` is another spelling of `StageConfig.tp_size`."""

    tp: Int = Field(default=1, ge=1, le=1024)


class Relay(Schema):
    """Transport settings for the edges that leave a stage, and the device on which its input tensors arrive."""

    slot_size_mb: Int = Field(default=512, ge=1, le=65536)
    credits: Int = Field(default=2, ge=1, le=1024)
    rank: Index | None = None
    world_size: Int | None = Field(default=None, ge=1)
    device: str | None = Field(default=None, pattern=r"^(cpu|mps|cuda(:\d+)?)$")

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if self.rank is not None and self.world_size is not None and self.rank >= self.world_size:
            raise ValueError(f"rank {self.rank} is outside a world_size of {self.world_size}; ranks start at 0")
        return self


class StageConfig(Schema):
    """One stage of a graph: its factory, its edges, and where it runs."""

    name: Name
    factory: Hook
    factory_args: Arguments = Field(default_factory=dict)
    next: Names | None = None
    terminal: bool = False
    route_fn: Hook | None = None
    gpu: Index | Annotated[list[Index], AfterValidator(_distinct)] | None = None
    tp_size: Int = Field(default=1, ge=1, le=1024)
    parallelism: Parallelism = Parallelism()
    process: Name | None = None
    worker_python: str | None = Field(default=None, min_length=1)
    runtime: Runtime = Runtime()
    runtime_arg_map: dict[Literal["max_seq_len", "video_fps"], str] = Field(default_factory=dict)
    wait_for: Names | None = None
    wait_for_fn: Hook | None = None
    merge_fn: Hook | None = None
    stream_to: Names = Field(default_factory=list)
    stream_done_to_fn: Hook | None = None
    can_accept_stream_before_payload: bool = False
    project_payload: dict[str, Hook] = Field(default_factory=dict)
    relay: Relay = Relay()

    @property
    def gpus(self) -> list[int]:
        return [] if self.gpu is None else [self.gpu] if isinstance(self.gpu, int) else self.gpu

    @property
    def targets(self) -> list[str]:
        return self.next or []

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, values: object) -> object:
        """Default `process` to the stage's name, and `tp_size` and `parallelism.tp` to each other."""
        if not isinstance(values, dict):
            return values
        values = {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}
        nested = values.get("parallelism", {})
        nested = nested.model_dump(exclude_unset=True) if isinstance(nested, Parallelism) else nested
        if isinstance(nested, dict):
            size = values.get("tp_size", nested.get("tp", 1))
            values |= {"tp_size": size, "parallelism": {"tp": size} | nested}
        return {"process": values.get("name")} | values

    @model_validator(mode="after")
    def _validate(self) -> Self:
        unknown = ", ".join(target for target in self.project_payload if target not in self.targets)
        given = [key for key in ("max_seq_len", "video_fps") if getattr(self.runtime, key) is not None]
        unmapped = ", ".join(key for key in given if key not in self.runtime_arg_map)
        keywords = list(self.runtime_arg_map.values())
        size = self.tp_size
        problems = [
            (self.next == [], "next is empty; name a stage, or set terminal in its place"),
            (self.next and self.terminal, "has both next and terminal; keep one"),
            (not self.next and not self.terminal, "has neither next nor terminal; give one"),
            (self.terminal and self.route_fn, "is terminal, so route_fn has nothing to choose; drop it"),
            (size != self.parallelism.tp, f"tp_size is {size} and parallelism.tp is {self.parallelism.tp}; keep one"),
            (self.gpu is not None and len(self.gpus) != size, f"gpu is {self.gpu}, but tp_size is {size}; list {size}"),
            (self.wait_for == [], "wait_for is empty; name the stages to wait for"),
            (self.wait_for and not self.merge_fn, "wait_for needs a merge_fn; add one"),
            (self.merge_fn and not self.wait_for, "merge_fn needs wait_for; name the stages to wait for"),
            (self.wait_for_fn and not self.wait_for, "wait_for_fn needs wait_for; name the stages to choose from"),
            (self.stream_done_to_fn and not self.stream_to, "stream_done_to_fn needs stream_to; add it"),
            (unknown, f"project_payload names {unknown}, which is not in next; add it there, or drop it"),
            (unmapped, f"runtime sets {unmapped} with no runtime_arg_map entry; name the factory's keyword there"),
            (len(set(keywords)) < len(keywords), "runtime_arg_map maps two values to one keyword; give each its own"),
        ]
        for found, message in problems:
            if found:
                raise ValueError(message)
        return self
