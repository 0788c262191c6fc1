"""Opens a model from its options and configs, before any weights are loaded."""

import functools
from collections.abc import Mapping
from typing import Any

from impasto.accelerators.block_cache.settings import load_options_in, read_cache_file
from impasto.accelerators.forecast.load_options import open_for_plan
from impasto.accelerators.forecast.plan import load_plans
from impasto.engine.processor import RequestProcessor
from impasto.errors import RequestError
from impasto.external.checkpoint import open_checkpoint
from impasto.models.in_memory.checkpoint import PipelineCheckpoint
from impasto.models.loading import check_options
from impasto.options import ModelOptions
from impasto.request import DEFAULT_FIELDS, Request
from impasto.runtime.process import peer_launchers


def open_model(
    options: Mapping[str, object],
    for_another_gpu: bool = False,
    only_request: Request | None = None,
    pipeline: object = None,
) -> RequestProcessor:
    """Validate load options and defaults for requests, and read the model's configs. No weights are loaded.

    The plan of `only_request`, or else the default plan, adds the load options that it needs. A `pipeline` in
    memory takes the place of `model_path`.
    """
    defaults: dict[str, Any] = {key: value for key, value in options.items() if key in DEFAULT_FIELDS}
    load = {key: value for key, value in options.items() if key not in defaults}
    if misplaced := Request.pick(load):
        raise RequestError("belongs to a request; give it to generate", next(iter(misplaced)))
    if pipeline is not None:
        if load.get("model_path") is not None:
            raise RequestError("names a model, and so does the pipeline; drop it, or use from_pretrained", "model_path")
        load["model_path"] = type(pipeline).__name__
    if "worker_python" in load:
        raise RequestError("an Engine runs in the process that makes it; start that with this Python", "worker_python")
    if defaults.get("cache_dit_config") is not None:
        defaults["cache_dit_config"] = read_cache_file(defaults["cache_dit_config"])
        load = load_options_in(defaults["cache_dit_config"], load) | {k: v for k, v in load.items() if v is not None}
    if defaults.get("cache_plan") is not None:
        defaults["cache_plan"] = load_plans(defaults["cache_plan"])
    request = only_request or Request.parse(defaults if defaults.get("cache_plan") else {})
    return open_for_plan(functools.partial(_open_model, defaults, for_another_gpu, pipeline), load, request)


def _open_model(
    defaults: Mapping[str, object], for_another_gpu: bool, pipeline: object, load: Mapping[str, object]
) -> RequestProcessor:
    parsed = ModelOptions.parse(load)
    if parsed.gpu_ids and peer_launchers() is None:
        parsed = parsed.model_copy(update={"device": f"cuda:{parsed.gpu_ids[0]}"})
    checkpoint = open_checkpoint(parsed) if pipeline is None else PipelineCheckpoint(parsed, pipeline)
    checkpoint.is_for_another_gpu = for_another_gpu
    check_options(checkpoint)
    return RequestProcessor(checkpoint, defaults)
