"""`impasto serve` for one diffusion model, and what it shares with serving a stage graph."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from impasto.cli.command import with_secrets
from impasto.cli.config import ConfigFile, stored_flags
from impasto.cli.flags import Parser
from impasto.errors import RequestError
from impasto.options import ModelOptions
from impasto.request import Request, storable
from impasto.runtime.interpreter import ENGINE_NEEDS, Needs, check_python
from impasto.server.options import Limits, Replicas, ServeOptions
from impasto.server.tasks import DIFFUSION_TASKS

if TYPE_CHECKING:
    from impasto.server.served_model import ModelSpec

ENGINE = "impasto.server.worker.diffusion.load:load"


def add_serving_flags(parser: Parser, without: Sequence[str] = ()) -> None:
    parser.add_schema("serving", ServeOptions, without=[*without, *Limits.model_fields, *Replicas.model_fields])
    parser.add_schema("limits", Limits, without)
    parser.add_schema("replicas", Replicas, without)


def graph_named(words: Sequence[str], parser: Parser, config: ConfigFile | None) -> str | None:
    """Return the graph given as a flag or in the config file. It decides which other flags exist."""
    typed = parser.peek(words, "graph")
    graph = stored_flags(config).get("graph") if typed is None else typed
    return None if graph is None else str(graph)


def has_models(words: Sequence[str], parser: Parser, config: ConfigFile | None) -> bool:
    """Return whether --models is given, as a flag or in the config file."""
    if isinstance(stored := stored_flags(config).get("models"), dict):
        raise RequestError("lists models, which need a file of their own; give that with --models", "config")
    return stored is not None or parser.peek(words, "models") is not None


def serve_options(values: Mapping[str, object], needs: Needs = ENGINE_NEEDS) -> ServeOptions:
    """Parse the serving options, and check that --worker-python has `needs`, which the worker imports."""
    options = ServeOptions.parse(with_secrets(ServeOptions.pick(values)))
    if options.worker_python:
        check_python(options.worker_python, needs)
    return options


def run_serve(model: ModelOptions, defaults: Request, options: ServeOptions) -> None:
    from impasto.server.main import serve

    serve(options, [engine_spec(model, defaults, options)])


def engine_spec(model: ModelOptions, defaults: Request, options: ServeOptions) -> "ModelSpec":
    from impasto.server.pool.placement import one_replica, place_engine
    from impasto.server.served_model import ModelSpec

    name, replica = model.served_model_name or public_name(model.model_path), one_replica(model, options)
    settings = engine_settings(replica, named_loras(defaults), options)
    placement_of = place_engine(replica, model.gpu_ids, options, settings)
    return ModelSpec(name, options, ENGINE, settings, DIFFUSION_TASKS, placement_of)


def named_loras(defaults: Request) -> Request:
    """Name the LoRAs after their files if they have no nicknames, as clients choose them by name."""
    if defaults.lora_path and not defaults.lora_nickname:
        names = [Path(os.path.abspath(path)).name.removesuffix(".safetensors") for path in defaults.lora_path]
        if len(set(names)) < len(names):
            raise RequestError("is needed, as two LoRAs have the same file name; give each a name", "lora_nickname")
        defaults = defaults.but(lora_nickname=names)
    return defaults


def engine_settings(model: ModelOptions, defaults: Request, options: ServeOptions) -> dict[str, Any]:
    return {"options": {"warmup_request": {}} | storable(model) | storable(defaults), "plans": options.plans}


def public_name(model_path: str) -> str:
    """Return a model's id in the API. A folder or a file gives its base name, as clients are never shown a path."""
    path = os.path.abspath(os.path.expanduser(model_path))
    return os.path.basename(path) if os.path.exists(path) else model_path
