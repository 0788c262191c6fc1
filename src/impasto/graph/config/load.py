"""Loading a validated `GraphConfig` from a file, a built-in's name, a checkpoint or a dict, with overrides."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from pydantic import Field

from impasto.errors import RequestError, one_line, suggestion
from impasto.graph.builtin import ARCHITECTURES, BUILTINS
from impasto.graph.config.fields import Index, StageConfig
from impasto.graph.config.graph_config import GraphConfig, merged
from impasto.graph.config.peer_files import refuse_peer_config, refuse_peer_stages
from impasto.graph.hooks import import_hook
from impasto.utils.files import read_data, read_json
from impasto.utils.parsing import check_size
from impasto.utils.schema import Float, Int, Schema

Source = str | os.PathLike[str] | Mapping[str, object] | GraphConfig | type[GraphConfig]


def load_config(source: Source, **overrides: object) -> GraphConfig:
    """Load and validate a graph. An override is a config field or a role's setting, such as `talker_gpu`."""
    overrides = {key: value for key, value in overrides.items() if value is not None}
    cls, values, folder = _read_source(source)
    for key, value in (*values.items(), *overrides.items()):
        check_size(value, str(key))
    if cls is None:
        cls = _class_for(values | overrides, folder)
    fields = cls.pick(overrides)
    if "stages" in values and (options := [key for key in fields if key not in GraphConfig.model_fields]):
        raise RequestError("cannot apply, as the stages are already listed; use runtime_overrides", options[0])
    config = cls.parse(merged(values, fields))
    if "stages" in values:
        _refuse_ignored_options(config)
    config = _apply_role_overrides(config, {key: value for key, value in overrides.items() if key not in fields})
    _refuse_unserializable(config)
    config._folder = folder
    return config


def config_class(source: Source) -> type[GraphConfig]:
    """Return the `GraphConfig` class that `source` selects, without validating its fields."""
    cls, values, folder = _read_source(source)
    return cls or _class_for(values, folder)


def read_model_config(model_path: str) -> dict[str, Any]:
    """Return the config.json of a local folder or a hub id, or {} if that file is not a JSON object."""
    file = Path(os.path.expanduser(model_path), "config.json")
    if not os.path.isdir(file.parent):
        from huggingface_hub import hf_hub_download

        try:
            file = Path(hf_hub_download(model_path, "config.json"))
        except Exception as error:
            cause = f"{model_path} is no folder, and its config.json cannot be fetched ({one_line(error, 120)})"
            raise RequestError(f"{cause}; check the name", "model_path") from error
    settings = read_json(file, "model_path")
    return settings if isinstance(settings, dict) else {}


def _refuse_ignored_options(config: GraphConfig) -> None:
    """Refuse an option edited in a saved graph: its stages are already built, so the edit would have no effect."""
    listed = {stage.name: stage.factory_args for stage in config.stages}
    for option, field in type(config).model_fields.items():
        default = field.get_default(call_default_factory=True)
        if option in GraphConfig.model_fields or field.is_required() or getattr(config, option) == default:
            continue
        default_arguments = _factory_arguments(config.model_copy(update={option: default}))
        for (stage, key), value in _factory_arguments(config).items():
            if value != default_arguments.get((stage, key)) and value != listed.get(stage, {}).get(key):
                raise RequestError("cannot apply, as the stages are already listed; use runtime_overrides", option)


def _refuse_unserializable(config: GraphConfig) -> None:
    for field, value in config.model_dump().items():
        try:
            msgspec.msgpack.encode(value, enc_hook=str)
        except (UnicodeError, OverflowError) as error:
            raise RequestError(f"cannot go to a stage's process ({one_line(error)}); correct it", field) from error


def _factory_arguments(config: GraphConfig) -> dict[tuple[str, str], object]:
    stages = map(StageConfig.model_validate, config.build().get("stages", ()))
    return {(stage.name, key): value for stage in stages for key, value in stage.factory_args.items()}


def _read_source(source: Source) -> tuple[type[GraphConfig] | None, dict[str, object], Path | None]:
    """Return the config class if `source` decides it, the field values, and the folder of the graph's file."""
    if isinstance(source, GraphConfig):
        return type(source), source.as_given(), source.folder
    if isinstance(source, type) and issubclass(source, GraphConfig):
        return source, {}, None
    if isinstance(source, Mapping):
        return None, dict(source), None
    if not isinstance(source, str | os.PathLike):
        raise RequestError(f"is a {type(source).__name__}; give a file, a name, a dict or a GraphConfig", "graph")
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))
    if cls := _registered_class(text, by_name=True):
        return cls, {}, None
    if path.suffix.lower() in (".yaml", ".yml", ".json") or os.path.isfile(path):
        if not isinstance(values := read_data(path, "graph"), dict):
            raise RequestError(f"{path} holds a {type(values).__name__}; write a map with `stages`", "graph")
        refuse_peer_stages(values)
        return None, values, path.absolute().parent
    if os.path.isdir(path) or "/" in text:
        return None, {"model_path": text}, None
    hint = suggestion(text, BUILTINS, f"give a YAML or JSON file, a checkpoint, or one of: {', '.join(BUILTINS)}")
    raise RequestError(f"there is no graph {text}; {hint}", "graph")


def _class_for(values: Mapping[str, object], folder: Path | None) -> type[GraphConfig]:
    if (name := values.get("config_cls")) is not None:
        return _named_class(str(name), folder)
    if "stages" in values or not values.get("model_path"):
        return GraphConfig
    settings = read_model_config(str(values["model_path"]))
    architectures = [str(name) for name in (*(settings.get("architectures") or ()), settings.get("model_type")) if name]
    for architecture in architectures:
        if cls := _registered_class(architecture):
            return cls
    found = ", ".join(architectures) or "not stated"
    raise RequestError(f"no graph is known for its architecture ({found}); name a graph, or list stages", "model_path")


def _named_class(name: str, folder: Path | None) -> type[GraphConfig]:
    if name in ("GraphConfig", "PipelineConfig"):
        return GraphConfig
    if "." in name or ":" in name:
        return _import_class(name, folder)
    for path in BUILTINS.values():
        if path.endswith(f".{name}"):
            return _import_class(path)
    subclass = next((cls for cls in _subclasses(GraphConfig) if cls.__name__ == name), None)
    if cls := subclass or _registered_class(name, by_name=True):
        return cls
    refuse_peer_config(name)
    raise RequestError(f"there is no config {name}; give its import path, like my_module.{name}", "config_cls")


def _registered_class(key: str, by_name: bool = False) -> type[GraphConfig] | None:
    """Find the built-in graph or imported subclass for an architecture or alias, or for a name with `by_name`."""
    if key in ARCHITECTURES or (by_name and key in BUILTINS):
        return _import_class(BUILTINS[ARCHITECTURES.get(key, key)])
    return next((cls for cls in _subclasses(GraphConfig) if key in (cls.architecture, *cls.architecture_aliases)), None)


def _subclasses(cls: type[GraphConfig]) -> Iterator[type[GraphConfig]]:
    for child in reversed(cls.__subclasses__()):  # the latest definition wins
        yield child
        yield from _subclasses(child)


def _import_class(path: str, folder: Path | None = None) -> type[GraphConfig]:
    cls = import_hook(path, "config_cls", folder)
    if not (isinstance(cls, type) and issubclass(cls, GraphConfig)):
        raise RequestError(f"{path} is not a subclass of GraphConfig; name one", "config_cls")
    return cls


class RoleSettings(Schema):
    """The overrides for one role, such as `talker_gpu=1`. A role is a stage's name, or a key of `GraphConfig.roles`."""

    gpu: Index | Annotated[list[Index], Field(min_length=1)] | None = None
    tp_size: Int | None = Field(default=None, ge=1)
    memory_fraction: Float | None = Field(default=None, gt=0, le=1)
    mem_fraction_static: Float | None = Field(default=None, gt=0, lt=1)
    encoder_mem_reserve: Float | None = Field(default=None, ge=0, lt=1)
    worker_python: str | None = Field(default=None, min_length=1)


def _apply_role_overrides(config: GraphConfig, overrides: Mapping[str, object]) -> GraphConfig:
    if not overrides:
        return config
    values = config.as_given()
    stages = {stage["name"]: stage for stage in values["stages"]}
    roles = {name: name for name in stages} | {role: name for role, name in config.roles.items() if name in stages}
    keys = {f"{role.replace('-', '_')}_{field}": (role, field) for role in roles for field in RoleSettings.model_fields}
    by_role: dict[str, dict[str, object]] = {}
    for key, value in overrides.items():
        if key not in keys:
            otherwise = f"give a field of the graph, or ROLE_SETTING with a role of: {', '.join(roles)}"
            hint = suggestion(key, [*keys, *type(config).model_fields], otherwise)
            raise RequestError(f"no such option; {hint}", key)
        role, field = keys[key]
        by_role.setdefault(role, {})[field] = value
    for role, given in by_role.items():
        try:
            stages[roles[role]] = _apply_to_stage(stages[roles[role]], RoleSettings.parse(given))
        except RequestError as error:
            raise RequestError(error.reason, f"{role}_{error.field}") from None
    return config.parse(values | {"stages": list(stages.values())})


def _apply_to_stage(stage: dict[str, Any], settings: RoleSettings) -> dict[str, Any]:
    gpu, runtime = stage["gpu"] if settings.gpu is None else settings.gpu, stage["runtime"]
    size = settings.tp_size or (len(gpu) if isinstance(gpu, list) else stage["tp_size"] if gpu is None else 1)
    total = settings.memory_fraction or runtime["resources"]["total_gpu_memory_fraction"]
    static = settings.mem_fraction_static or runtime["sglang_server_args"]["mem_fraction_static"]
    if settings.encoder_mem_reserve:
        fraction = static or total or 1.0
        static = round(fraction - settings.encoder_mem_reserve, 9)
        if static <= 0:
            raise RequestError(f"leaves nothing of the stage's share of {fraction:g}; lower it", "encoder_mem_reserve")
    runtime = {"resources": {"total_gpu_memory_fraction": total}, "sglang_server_args": {"mem_fraction_static": static}}
    stage = stage | {"worker_python": settings.worker_python or stage["worker_python"]}
    return merged(stage, {"gpu": gpu, "tp_size": size, "parallelism": {"tp": size}, "runtime": runtime})
