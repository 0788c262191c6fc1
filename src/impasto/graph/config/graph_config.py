"""`GraphConfig`, the schema of a graph and the base class of every model's own graph."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, PrivateAttr, ValidationError, model_validator

from impasto.errors import RequestError, suggestion
from impasto.graph.config.fields import Arguments, Capabilities, Endpoints, Hook, Placement, Runtime, StageConfig
from impasto.graph.config.topology import Topology
from impasto.runtime.ray.connection import check_address
from impasto.utils.schema import Int, Schema, describe_invalid


def _as_text(value: object) -> object:
    if type(value) in (int, float, bool):  # YAML parses unquoted text such as 1 or false into these
        return str(value).lower()
    if isinstance(value, str) and "\0" in value:
        raise ValueError("holds a null character; remove it")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Text = Annotated[str, BeforeValidator(_as_text)]


class GraphConfig(Schema):
    """A validated graph: its stages and its graph-wide settings. docs/graphs.md describes each field.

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
