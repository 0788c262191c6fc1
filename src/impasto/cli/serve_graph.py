"""`impasto serve --graph`, which validates a stage graph and starts a server whose worker loads it again."""

from collections.abc import Sequence
from pathlib import Path

from impasto.cli.config import ConfigFile, stored_flags, with_config
from impasto.cli.flags import Parser, flag
from impasto.cli.graph import parse_overrides
from impasto.cli.serve import ENGINE, add_serving_flags, engine_settings, named_loras, public_name, serve_options
from impasto.errors import RequestError
from impasto.graph.builtin.diffusion.config import DiffusionConfig
from impasto.graph.config.graph_config import GraphConfig
from impasto.graph.config.load import RoleSettings, config_class, load_config
from impasto.graph.config.plan import make_plan
from impasto.graph.graph import unsupported
from impasto.options import ModelOptions
from impasto.request import Request
from impasto.runtime.interpreter import GRAPH_NEEDS
from impasto.server.options import ServeOptions
from impasto.server.pool.placement import place_graph
from impasto.server.protocol import Data
from impasto.server.served_model import ModelSpec
from impasto.server.tasks import DIFFUSION_TASKS, graph_tasks

_SERVICE = "impasto.server.worker.graph.service:GraphService"
_SERVING = (*ServeOptions.model_fields, "graph", "served_model_name")
_FOR_RAY = ("ray_address", "ray_cpus")  # the graph's own fields, which its file may give too
_FOR_MEDIA = ("plan", "max_frames", "max_steps", "max_outputs")
_FOR_ENGINES = ("min_replicas", "max_replicas", "scale_down_delay", "max_call_seconds")


def run_serve_graph(source: str, words: Sequence[str], parser: Parser, file: ConfigFile | None) -> None:
    """Serve a graph. `parser` is that of `impasto serve`; its engine flags apply only to the diffusion graph."""
    cls = config_class(source)
    is_split = issubclass(cls, DiffusionConfig)
    if {"-h", "--help"} & {*words}:
        return _print_help(source, cls, parser if is_split else None)
    values = _read_flags(words, parser, file, parser.fields if is_split else _SERVING)
    from impasto.server.main import serve

    try:
        spec = graph_spec(source, values, parser)
        serve(spec.options, [spec])
    except RequestError as error:
        if error.field and error.field in (*values, *(["options"] if is_split else [])):
            raise RequestError(error.reason, flag(error.field)) from None
        raise


def graph_spec(source: str, given: Data, parser: Parser) -> ModelSpec:
    """Validate a graph. What is `given` and is no flag of `impasto serve` for it overrides the graph's config."""
    is_split = issubclass(config_class(source), DiffusionConfig)
    known = {*(parser.fields if is_split else _SERVING)} - {"model_path", *_FOR_RAY}
    values = {name: value for name, value in given.items() if name in known}
    overrides = {name: value for name, value in given.items() if name not in known}
    return (_split_engine_spec if is_split else _stage_graph_spec)(source, values, overrides)


def defaults_for_graph(source: str, flags: Data) -> Data:
    """Return those of the flags beside --models that a graph takes."""
    is_split = issubclass(config_class(source), DiffusionConfig)
    taken = (flags.keys() if is_split else {*_SERVING} - {*_FOR_MEDIA}) - {*_FOR_ENGINES}
    return {name: value for name, value in flags.items() if name in taken}


def _print_help(source: str, cls: type[GraphConfig], parser: Parser | None) -> None:
    if parser is None:
        parser = Parser(prog="impasto serve", usage=f"%(prog)s --graph {source.replace('%', '%%')} [flags]")
        group = parser.add_argument_group("the graph (a list is one value, like '[a, b]')")
        for name, field in cls.model_fields.items():
            if field.description and name not in _SERVING:
                group.add_argument(flag(name), metavar="VALUE", help=field.description.replace("%", "%%"))
        add_serving_flags(parser, without=(*_FOR_MEDIA, "models"))
    settings = ", ".join(flag(f"ROLE_{name}") for name in RoleSettings.model_fields)
    role = f"one of {', '.join(cls.roles)}" if cls.roles else "a stage's name"
    parser.epilog = f"The graph's fields are flags too, and so are {settings}, where ROLE is {role}."
    parser.print_help()


def _read_flags(words: Sequence[str], parser: Parser, file: ConfigFile | None, known: Sequence[str]) -> Data:
    """Return the values of all flags: the `known` ones, and the others, which are the graph's."""
    known_words: list[str] = []
    graph_words = [] if words[0].startswith("--") else ["--model-path"]
    current = graph_words
    for word in words:
        if word.startswith("--"):
            name = word[2:].partition("=")[0].replace("-", "_")
            current = known_words if name in (*known, "config") and name != "model_path" else graph_words
        current.append(word)
    typed = parser.parse(known_words)
    if "model_path" in typed:  # a word that followed the value of another flag
        graph_words = ["--model-path", typed.pop("model_path"), *graph_words]
    if graph_words.count("--model-path") > 1:
        raise RequestError("is given twice; drop one", "model_path")
    return with_config(typed | parse_overrides(graph_words), file, [*known, *stored_flags(file)])


def _load_checked(source: str, overrides: Data) -> GraphConfig:
    config = load_config(source, **overrides)
    make_plan(config)
    for refusal in unsupported(config):
        raise refusal
    return config


def _with_ray_address(config: GraphConfig, options: ServeOptions) -> ServeOptions:
    """Tell the server that the stages are on Ray, so that it survives lost nodes. The worker itself stays local."""
    return options.model_copy(update={"ray_address": config.ray_address})


def _stage_graph_spec(source: str, values: Data, overrides: Data) -> ModelSpec:
    options = serve_options(values, GRAPH_NEEDS)
    for name in _FOR_MEDIA:
        if values.get(name) is not None:
            raise RequestError("is for a diffusion model, which this graph is not; drop it", name)
    config = _load_checked(source, overrides)
    options = _with_ray_address(config, options)
    placement_of = place_graph(make_plan(config), options)
    tasks = graph_tasks(config.capabilities.tasks, config.capabilities.outputs)
    name = str(values.get("served_model_name") or public_name(config.name or Path(source).stem))
    return ModelSpec(name, options, _SERVICE, {"graph": source, "overrides": overrides}, tasks, placement_of)


def _split_engine_spec(source: str, values: Data, overrides: Data) -> ModelSpec:
    options = serve_options(values)
    if engine := {name: value for name, value in values.items() if name not in _SERVING}:
        overrides |= {"options": _merged_options(overrides, engine)}
    config = _load_checked(source, overrides)
    assert isinstance(config, DiffusionConfig)
    options = _with_ray_address(config, options)
    model = ModelOptions.parse(ModelOptions.pick(config.options) | {"model_path": config.model_path})
    if options.replicas[1] > 1 and (model.num_gpus or model.gpu_ids):
        field = "num_gpus" if model.num_gpus else "gpu_ids"
        raise RequestError("is not divided among a graph's replicas; give each stage its GPU", field)
    placement_of = place_graph(make_plan(config), options)
    defaults = named_loras(Request.parse(Request.pick(config.options)))
    if defaults.lora_nickname and "lora_nickname" not in config.options:
        overrides |= {"options": _merged_options(overrides, {"lora_nickname": defaults.lora_nickname})}
    name = str(values.get("served_model_name") or model.served_model_name or public_name(model.model_path))
    settings = engine_settings(model, defaults, options) | {"graph": source, "overrides": overrides}
    return ModelSpec(name, options, ENGINE, settings, DIFFUSION_TASKS, placement_of)


def _merged_options(overrides: Data, engine: Data) -> Data:
    if not isinstance(options := overrides.get("options", {}), dict):
        raise RequestError("should be a map of the engine's options; give them as flags", "options")
    return options | engine
