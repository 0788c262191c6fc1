"""`impasto serve --models`, which reads a file of several models and starts one server for them all."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from impasto.cli.command import CommandReader, with_warmup
from impasto.cli.config import ConfigFile, field_name, overridden_by
from impasto.cli.flags import Parser, flag
from impasto.cli.serve import engine_spec, serve_options
from impasto.cli.serve_graph import defaults_for_graph, graph_spec
from impasto.errors import RequestError
from impasto.options import ModelOptions, WorkerOptions
from impasto.request import Request
from impasto.server.options import Replicas, ServeOptions
from impasto.server.protocol import Data
from impasto.server.served_model import ModelSpec, naming_errors
from impasto.utils.files import read_data
from impasto.utils.libraries import configure_libraries
from impasto.utils.problems import Problems

# The serving options that each model may set for itself. The others are the whole server's.
_MODEL_KEYS = {
    *Replicas.model_fields,
    *WorkerOptions.model_fields,
    *("plan", "model_alias", "stall_timeout", "max_queue_size", "max_call_seconds", "pinned"),
    *("max_decoded_mb", "max_pixels", "max_frames", "max_steps", "max_outputs", "max_audio_length"),
}
_SERVER_KEYS = ServeOptions.model_fields.keys() - _MODEL_KEYS
_NOT_SHARED = ("model_path", "graph", "served_model_name", "model_alias")
_AUTOSCALING = {"min_replicas", "max_replicas", "scale_down_delay"}
_IGNORED_PREFIX = "x-"  # of a key beside `models` that only holds YAML anchors, as in Docker Compose


def read_models(words: Sequence[str], parser: Parser, config: ConfigFile | None) -> "ModelsFile":
    """Read the command's flags and its --models file, and raise one error with every fault that they show."""
    reader = CommandReader(parser)
    flags = reader.read_shared(words, config)
    for name in _NOT_SHARED:
        if name in flags:
            raise RequestError("is for one model, and --models gives several; move it into that file", name)
    return ModelsFile(parser, flags, reader.notes)


class ModelsFile:
    """The specs of the models in a --models file. A flag that concerns one model is a default for all that take it."""

    def __init__(self, parser: Parser, flags: Data, notes: list[str]) -> None:
        self.notes = notes  # for the user: options that have no effect
        self._parser = parser
        self._server = {name: value for name, value in flags.items() if name in _SERVER_KEYS}
        self._defaults = {name: value for name, value in flags.items() if name not in _SERVER_KEYS}
        self._untaken = set(self._defaults)
        self.options = serve_options(self._server)
        assert self.options.models
        configure_libraries()
        problems, specs = Problems(), dict[str, ModelSpec]()
        for name, entry in _entries(self.options.models).items():
            with problems.collecting(), naming_errors(name):
                specs[name] = self._spec(name, _options_in(entry))
        self.specs = _renamed(specs)
        problems.add(*_shared_names(self.specs))
        problems.raise_all()
        for name in sorted(self._untaken):
            problems.add(RequestError("is for a diffusion model, and the file has only graphs; drop it", name))
        problems.raise_all()

    def _spec(self, name: str, entry: Data) -> ModelSpec:
        if (graph := entry.get("graph")) is not None:
            defaults = defaults_for_graph(str(graph), self._defaults)
            return graph_spec(str(graph), self._with_defaults(entry, defaults), self._parser)
        reader = CommandReader(self._parser)
        values = reader.checked(self._with_defaults(reader.translated(entry), self._defaults))
        self.notes += [f"models.{name}: {note}" for note in reader.notes]
        sampling = Request.parse(Request.pick(values))
        model = with_warmup(ModelOptions.parse(ModelOptions.pick(values)), sampling, is_only_request=False)
        return engine_spec(model, sampling, serve_options(values))

    def _with_defaults(self, entry: Data, defaults: Data) -> Data:
        """Lay a model's own options over the flags. A null takes a default away."""
        for name in entry:
            if name in _SERVER_KEYS:
                raise RequestError(f"is for the whole server; give it as {flag(name)}, or in --config", name)
        if "served_model_name" in entry:
            raise RequestError("a model's key in the file is its name; for more, give model_alias", "served_model_name")
        self._untaken -= defaults.keys()
        dropped = overridden_by(entry) | _replica_flags_overridden_by(entry)
        values = {name: value for name, value in defaults.items() if name not in dropped} | entry
        return self._server | {name: value for name, value in values.items() if value is not None}


def _replica_flags_overridden_by(entry: Data) -> set[str]:
    """Return the flags that contradict a model's own options, or that need one which it takes away."""
    given = {name for name, value in entry.items() if value is not None}
    removed, overridden = entry.keys() - given, set[str]()
    if "dp_size" in given or "max_replicas" in removed:
        overridden |= _AUTOSCALING
    if "max_replicas" in given:
        overridden.add("dp_size")
    if "ray_address" in removed:
        overridden.add("ray_cpus")
    return overridden


def _entries(path: Path) -> dict[str, object]:
    data = read_data(path, "models")
    entries = data.get("models") if isinstance(data, dict) else None
    if not isinstance(entries, dict) or not entries:
        raise RequestError(f"{path} should map each model's name to its options, under `models:`", "models")
    for key in data:
        if key != "models" and not str(key).startswith(_IGNORED_PREFIX):
            remedy = f"give it as a flag, or in --config, or call it {_IGNORED_PREFIX}{key} if it only holds an anchor"
            raise RequestError(f"{path} sets {key} beside `models`; {remedy}", "models")
    for name in entries:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise RequestError(f"{path} names a model {name!r}; write its name as text, in quotes", "models")
    return entries


def _options_in(entry: object) -> Data:
    """Return a model's options by field name. Text alone is its model_path."""
    if isinstance(entry, str):
        return {"model_path": entry}
    if not isinstance(entry, dict):
        raise RequestError("should be a map of options, with a model_path or a graph")
    options: Data = {}
    for key, value in entry.items():
        if (name := field_name(key)) in options:
            raise RequestError("is set twice; keep one", name)
        options[name] = value
    if isinstance(plans := options.get("plan"), Mapping):
        options["plan"] = [f"{name}={file or ''}" for name, file in plans.items()]
    return options


def _renamed(specs: Mapping[str, ModelSpec]) -> list[ModelSpec]:
    """Give the specs their names in the file. Each remembers its default name, unless that could mean another model."""
    uses = Counter(each for name, spec in specs.items() for each in {name, *spec.names})
    return [
        replace(spec, name=name, own_server_name=spec.name if uses[spec.name] == 1 else None)
        for name, spec in specs.items()
    ]


def _shared_names(specs: Collection[ModelSpec]) -> Iterator[RequestError]:
    owners = {spec.name: spec.name for spec in specs}
    for spec in specs:
        for alias in spec.options.model_alias:
            if (owner := owners.setdefault(alias, spec.name)) != spec.name:
                field = f"models.{spec.name}.model_alias"
                yield RequestError(f"{alias} is already a name of the model {owner}; choose another", field)
