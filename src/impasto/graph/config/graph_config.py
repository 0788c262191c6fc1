"""`GraphConfig`, the schema of a graph and the base of every model's own, and the validation of its topology."""

import graphlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, PrivateAttr, ValidationError, model_validator

from impasto.errors import RequestError, suggestion
from impasto.graph.config.fields import Arguments, Capabilities, Endpoints, Hook, Placement, Runtime, StageConfig
from impasto.runtime.ray.connection import check_address
from impasto.utils.schema import Int, Schema, describe_invalid

MAX_STAGES = 256


class Topology:
    """The edges between a graph's stages: payload edges (`next`) and stream edges (`stream_to`)."""

    def __init__(self, stages: Sequence[StageConfig], entry: str) -> None:
        if len(stages) > MAX_STAGES:
            raise RequestError(f"is over the limit of {MAX_STAGES} stages; merge some", "stages")
        self.entry = entry
        self.names = [stage.name for stage in stages]
        self.stages = {stage.name: stage for stage in stages}
        self.terminals = [stage.name for stage in stages if stage.terminal]
        self.senders = {name: [stage.name for stage in stages if name in stage.targets] for name in self.names}
        self.streamers = {name: [stage.name for stage in stages if name in stage.stream_to] for name in self.names}

    def order(self) -> list[str]:
        """Return the stages' names in topological order."""
        upstream = {name: self.senders[name] + self.streamers[name] for name in self.names}
        return list(graphlib.TopologicalSorter(upstream).static_order())

    def downstream(self, starts: Iterable[str]) -> set[str]:
        """Return `starts` and every stage reachable from them."""
        found, pending = set(), list(starts)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self.stages[name].targets + self.stages[name].stream_to
        return found

    def starts_on_chunk(self, name: str) -> bool:
        """Whether a stage starts at its first chunk: it allows that, and its payload may come only after the stream."""
        if not (self.stages[name].can_accept_stream_before_payload and self.streamers[name]):
            return False
        return not self.senders[name] or not self.downstream(self.streamers[name]).isdisjoint(self.senders[name])

    def require(self, name: str, field: str) -> None:
        if name not in self.stages:
            hint = suggestion(name, self.names, f"the stages are {', '.join(self.names)}")
            raise RequestError(f"there is no stage {name}; {hint}", field)

    def validate(self, fused: Sequence[Sequence[str]]) -> None:
        self._validate_names()
        self._validate_paths()
        for stage in self.stages.values():
            self._validate_inputs(stage)
        self._validate_joins()
        members = [name for group in fused for name in group]
        for name in members:
            self.require(name, "fused_stages")
            if members.count(name) > 1:
                raise RequestError(f"{name} is listed twice; a stage belongs to one group", "fused_stages")
        for group in fused:
            if reason := self._why_not_fusable(group):
                raise RequestError(f"cannot fuse [{', '.join(group)}]: {reason}", "fused_stages")

    def _validate_names(self) -> None:
        self.require(self.entry, "entry_stage")
        for name, stage in self.stages.items():
            if self.names.count(name) > 1:
                raise RequestError(f"two stages are named {name}; rename one", "stages")
            for field in ("next", "stream_to", "wait_for"):
                for other in getattr(stage, field) or ():
                    self.require(other, f"stages.{name}.{field}")

    def _validate_paths(self) -> None:
        try:
            self.order()
        except graphlib.CycleError as error:
            remedy = "remove one of its edges" if self.terminals else "no stage is terminal, so make the last one so"
            raise RequestError(f"{' -> '.join(error.args[1])} is a cycle; {remedy}", "stages") from None
        reached = self.downstream([self.entry])
        if unreachable := ", ".join(name for name in self.names if name not in reached):
            raise RequestError(f"{unreachable} is unreachable from {self.entry}; route to it, or remove it", "stages")

    def _validate_inputs(self, stage: StageConfig) -> None:
        name, senders = stage.name, self.senders[stage.name]
        field = f"stages.{name}.wait_for"
        if missing := ", ".join(source for source in stage.wait_for or () if source not in senders):
            raise RequestError(f"{missing} never sends to {name}; add {name} to its next, or do not wait for it", field)
        if stage.wait_for and (unlisted := ", ".join(source for source in senders if source not in stage.wait_for)):
            raise RequestError(f"{unlisted} sends to {name}, which does not wait for it; list it", field)
        if name != self.entry and not senders and not stage.can_accept_stream_before_payload:
            cause = f"gets chunks from {', '.join(self.streamers[name])} but never a payload"
            raise RequestError(f"{cause}; set can_accept_stream_before_payload, or route to it", f"stages.{name}")

    def _validate_joins(self) -> None:
        """Refuse a stage that gets two payloads for every request and does not join them."""
        always_run = {self.entry}  # no route_fn can skip these
        for name in self.order():
            sources = [other for other in self.senders[name] if other in always_run and not self.stages[other].route_fn]
            if len(sources) > 1 and not self.stages[name].wait_for:
                cause = f"gets a payload from each of {', '.join(sources)}"
                raise RequestError(f"{cause}; join them with wait_for and merge_fn", f"stages.{name}")
            if sources:
                always_run.add(name)

    def _why_not_fusable(self, group: Sequence[str]) -> str | None:
        stages = [self.stages[name] for name in group]
        if len(group) < 2:
            return "a group needs two stages or more"
        start = self.names.index(group[0])
        if self.names[start : start + len(group)] != list(group):
            return "they must be adjacent in stages, and in that order"
        for stage, after in itertools.pairwise(stages):
            if stage.targets != [after.name] or stage.route_fn:
                return f"{stage.name} must send to {after.name} alone, with no route_fn"
            if after.wait_for or self.senders[after.name] != [stage.name]:
                return f"{after.name} has fan-in, which only the first of a group may have"
        if parallel := [stage.name for stage in stages if stage.tp_size > 1]:
            return f"{parallel[0]} is tensor-parallel; leave it out"
        if len(gpus := sorted({gpu for stage in stages for gpu in stage.gpus})) > 1:
            return f"they are on GPUs {gpus}; put them on one"
        return None


def _as_text(value: object) -> object:
    if type(value) in (int, float, bool):  # YAML parses unquoted text such as 1 or false into these
        return str(value).lower()
    if isinstance(value, str) and "\0" in value:
        raise ValueError("holds a null character; remove it")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Text = Annotated[str, BeforeValidator(_as_text)]


class GraphConfig(Schema):
    """A validated graph: its stages and its graph-wide settings. docs/reference/graphs.md describes each field.

    A model's own graph is a subclass whose options are further fields, from which `build` makes the stages.
    """

    architecture: ClassVar[str | None] = None  # as in a checkpoint's config.json
    architecture_aliases: ClassVar[tuple[str, ...]] = ()
    roles: ClassVar[Mapping[str, str]] = {}  # the stage that plays each role
    core_weights: ClassVar[Mapping[str, float]] = {}  # each stage's relative share of CPU cores; 1 by default

    model_path: Text | None = None
    stages: list[StageConfig] = Field(default_factory=list)
    name: str | None = None
    entry_stage: str | None = None
    relay_backend: Literal["shm", "nccl", "nixl", "mooncake", "ray"] = "shm"
    ray_address: str | None = None
    ray_cpus: Int | None = Field(default=None, ge=1, le=4096)
    fused_stages: list[list[str]] = Field(default_factory=list)
    runtime_overrides: dict[str, Arguments] = Field(default_factory=dict)
    env_defaults: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Text] = Field(default_factory=dict)
    placement: Placement = Placement()
    placement_policy: Hook | None = None
    endpoints: Endpoints = Endpoints()
    terminal_stages_fn: Hook | None = None
    config_cls: str | None = None
    capabilities: Capabilities = Capabilities()

    _folder: Path | None = PrivateAttr(default=None)

    def build(self) -> dict[str, Any]:
        """Override to return `stages` and other fields derived from the options. Fields that the user gave win."""
        return {}

    def tensor_parallel_args(self, stage: StageConfig) -> dict[str, object]:
        """Override to return further factory arguments for a stage whose `tp_size` is above 1."""
        return {}

    @property
    def folder(self) -> Path | None:
        """The folder of the graph's file, which is searched first for hooks."""
        return self._folder

    @property
    def topology(self) -> Topology:
        return Topology(self.stages, self.entry_stage or "")

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-compatible data that `load_config` turns back into this graph."""
        return self.model_dump(mode="json")

    def as_given(self) -> dict[str, Any]:
        """Return the fields for revalidation, less an unset `relay_backend`, whose default depends on `ray_address`."""
        return self.model_dump(exclude={"relay_backend"} - self.model_fields_set)

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Validate `values`, raising a RequestError that names the stage and the field."""
        known = {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}
        try:
            return cls.model_validate(known)
        except ValidationError as error:
            raise cls._request_error(error, values) from None

    @model_validator(mode="wrap")
    @classmethod
    def _complete(cls, values: object, validate: ModelWrapValidatorHandler[Self]) -> Self:
        draft = validate(values)
        if not isinstance(values, dict):
            return draft
        given = {key: value for key, value in values.items() if value is not None}
        if "stages" not in given:
            given = merged(draft.build(), given)
            draft = validate(given)
        elif "capabilities" not in given and (declared := draft.build().get("capabilities")):
            given["capabilities"] = declared
        if not draft.stages:
            raise RequestError("a graph needs at least one stage; list them", "stages")
        defaults = {"name": draft.model_path, "entry_stage": draft.stages[0].name, "config_cls": cls._class_name()}
        if draft.ray_address is not None:
            defaults["relay_backend"] = "ray"
        config = validate(defaults | given)
        config._validate_cluster()
        topology = config.topology
        topology.validate(config.fused_stages)
        for name in config.runtime_overrides:
            topology.require(name, "runtime_overrides")
        return config

    def _validate_cluster(self) -> None:
        if self.ray_address is not None:
            check_address(self.ray_address)
            if self.relay_backend == "shm":
                remedy = "drop it, or give ray, nccl, nixl or mooncake"
                raise RequestError(f"shm cannot cross the nodes of a cluster; {remedy}", "relay_backend")
        elif self.ray_cpus or self.relay_backend == "ray":
            field = "ray_cpus" if self.ray_cpus else "relay_backend"
            raise RequestError("is for a Ray cluster; give ray_address too, or drop it", field)

    @classmethod
    def _class_name(cls) -> str | None:
        if cls is GraphConfig:
            return None
        importable = not cls.__module__.startswith(("impasto.", "__main__")) and "<" not in cls.__qualname__
        return f"{cls.__module__}.{cls.__qualname__}" if importable else cls.__name__

    @classmethod
    def _request_error(cls, error: ValidationError, values: Mapping[str, object]) -> RequestError:
        # A misspelt key also makes the right one missing, so the misspelling is reported first.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        if isinstance(cause := first.get("ctx", {}).get("error"), RequestError):
            return cause
        location = [str(part) for part in first["loc"] if not any(mark in str(part) for mark in ("[", "constrained-"))]
        if first["type"] == "extra_forbidden":
            fields = GraphConfig.model_fields | StageConfig.model_fields | Runtime.model_fields
            groups = {name: type(field.default) for name, field in fields.items() if isinstance(field.default, Schema)}
            owner = cls if len(location) == 1 else groups.get(location[-2], StageConfig)
            keys = owner.model_fields
            message = f"no such key; {suggestion(location[-1], keys, 'the keys are ' + ', '.join(keys))}"
        elif first["type"] == "missing":
            message = "is required; give it a value"
        else:
            message = str(cause or describe_invalid(first))
        if len(location) > 1 and location[0] == "stages" and isinstance(listed := values.get("stages"), list):
            stage = listed[int(location[1])]
            location[1] = str(stage.get("name", location[1])) if isinstance(stage, dict) else location[1]
        return RequestError(message, ".".join(location) or None)


def merged(base: Mapping[str, object], overrides: Mapping[str, object]) -> dict[str, Any]:
    """Return `base` updated with `overrides`, merging nested mappings."""
    result = dict(base)
    for key, value in overrides.items():
        current = result.get(key)
        current = current.model_dump() if isinstance(current, Schema) else current
        result[key] = merged(current, value) if isinstance(current, Mapping) and isinstance(value, Mapping) else value
    return result
