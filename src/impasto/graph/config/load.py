"""From a file, a name, a checkpoint or data to a checked GraphConfig."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from impasto.errors import RequestError, one_line, suggestion
from impasto.graph.builtin import BUILTINS
from impasto.graph.config.checkpoint import settings_in
from impasto.graph.config.fields import StageConfig
from impasto.graph.config.graph_config import GraphConfig, merged
from impasto.graph.config.roles import with_roles
from impasto.graph.hooks import import_hook
from impasto.utils.files import read_data
from impasto.utils.parsing import check_size

Source = str | os.PathLike[str] | Mapping[str, Any] | GraphConfig | type[GraphConfig]


def load_config(source: Source, **overrides: Any) -> GraphConfig:
    """An override is a field of the graph, an option of a model's own graph, or a role's setting (`talker_gpu`)."""
    overrides = {key: value for key, value in overrides.items() if value is not None}
    cls, values, folder = _read(source)
    for key, value in (*values.items(), *overrides.items()):
        check_size(value, str(key))
    if cls is None:
        cls = _class_for(values | overrides, folder)
    fields = cls.pick(overrides)
    if "stages" in values and (options := [key for key in fields if key not in GraphConfig.model_fields]):
        raise RequestError("cannot apply, as the stages are already listed; use runtime_overrides", options[0])
    config = cls.parse(merged(values, fields))
    if "stages" in values:
        _refuse_idle_options(config)
    config = with_roles(config, {key: value for key, value in overrides.items() if key not in fields})
    _refuse_unsendable(config)
    config._folder = folder
    return config


def config_class(source: Source) -> type[GraphConfig]:
    """The class that `source` names by itself, without checking its fields."""
    cls, values, folder = _read(source)
    return cls or _class_for(values, folder)


def _refuse_idle_options(config: GraphConfig) -> None:
    """A saved graph has both its options and its stages. An option that was changed afterwards would do nothing."""
    listed = {stage.name: stage.factory_args for stage in config.stages}
    for option, field in type(config).model_fields.items():
        default = field.get_default(call_default_factory=True)
        if option in GraphConfig.model_fields or field.is_required() or getattr(config, option) == default:
            continue
        usual = _arguments(config.model_copy(update={option: default}))
        for (stage, key), value in _arguments(config).items():
            if value != usual.get((stage, key)) and value != listed.get(stage, {}).get(key):
                raise RequestError("cannot apply, as the stages are already listed; use runtime_overrides", option)


def _refuse_unsendable(config: GraphConfig) -> None:
    for field, value in config.model_dump().items():
        try:
            msgspec.msgpack.encode(value, enc_hook=str)
        except (UnicodeError, OverflowError) as error:
            raise RequestError(f"cannot go to a stage's process ({one_line(error)}); correct it", field) from error


def _arguments(config: GraphConfig) -> dict[tuple[str, str], Any]:
    stages = map(StageConfig.model_validate, config.build().get("stages", ()))
    return {(stage.name, key): value for stage in stages for key, value in stage.factory_args.items()}


def _read(source: Source) -> tuple[type[GraphConfig] | None, dict[str, Any], Path | None]:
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
    if cls := _known(text, by_name=True):
        return cls, {}, None
    if path.suffix.lower() in (".yaml", ".yml", ".json") or os.path.isfile(path):
        if not isinstance(values := read_data(path, "graph"), dict):
            raise RequestError(f"{path} holds a {type(values).__name__}; write a map with `stages`", "graph")
        return None, values, path.absolute().parent
    if os.path.isdir(path) or "/" in text:
        return None, {"model_path": text}, None
    hint = suggestion(text, BUILTINS, f"give a YAML or JSON file, a checkpoint, or one of: {', '.join(BUILTINS)}")
    raise RequestError(f"there is no graph {text}; {hint}", "graph")


def _class_for(values: Mapping[str, Any], folder: Path | None) -> type[GraphConfig]:
    if (name := values.get("config_cls")) is not None:
        return _named_class(str(name), folder)
    if "stages" in values or not values.get("model_path"):
        return GraphConfig
    architectures = _architectures(str(values["model_path"]))
    for architecture in architectures:
        if cls := _known(architecture):
            return cls
    found = ", ".join(architectures) or "not stated"
    raise RequestError(f"no graph is known for its architecture ({found}); name a graph, or list stages", "model_path")


def _named_class(name: str, folder: Path | None) -> type[GraphConfig]:
    if name in ("GraphConfig", "PipelineConfig"):
        return GraphConfig
    if "." in name or ":" in name:
        return _imported(name, folder)
    for row in BUILTINS.values():
        if row.config_cls.replace(":", ".").endswith(f".{name}"):
            return _imported(row.config_cls)
    if cls := next((cls for cls in _subclasses(GraphConfig) if cls.__name__ == name), _known(name, by_name=True)):
        return cls
    raise RequestError(f"there is no config {name}; give its import path, like my_module.{name}", "config_cls")


def _known(word: str, by_name: bool = False) -> type[GraphConfig] | None:
    """A built-in graph, or a subclass that has been imported, for an architecture or an alias."""
    for name, row in BUILTINS.items():
        if word in row.architectures or (by_name and word == name):
            return _imported(row.config_cls)
    return next(
        (cls for cls in _subclasses(GraphConfig) if word in (cls.architecture, *cls.architecture_aliases)), None
    )


def _subclasses(cls: type[GraphConfig]) -> Iterator[type[GraphConfig]]:
    for child in reversed(cls.__subclasses__()):  # one that was defined again wins
        yield child
        yield from _subclasses(child)


def _imported(path: str, folder: Path | None = None) -> type[GraphConfig]:
    cls = import_hook(path, "config_cls", folder)
    if not (isinstance(cls, type) and issubclass(cls, GraphConfig)):
        raise RequestError(f"{path} is not a subclass of GraphConfig; name one", "config_cls")
    return cls


def _architectures(model_path: str) -> list[str]:
    settings = settings_in(model_path)
    return [str(name) for name in (*(settings.get("architectures") or ()), settings.get("model_type")) if name]
