"""The entry point through which the worker loads a diffusion model."""

import logging
import warnings

from impasto.errors import RequestError
from impasto.server.logs import log
from impasto.server.options import Limits
from impasto.server.protocol import Data, Service, Survey
from impasto.utils.libraries import (
    LIBRARIES,
    captured_logs,
    configure_libraries,
    disable_progress_bars,
    fast_imports,
    loading_warnings_in,
)


def load(settings: Data) -> Service:
    """Build the service. Library logs are held back until the model is warm, so that a failure is one line."""
    _prepare_libraries()
    with captured_logs() as captured, loading_warnings_in(captured):
        with fast_imports():
            from impasto.server.worker.diffusion.service import EngineService
            from impasto.server.worker.graph.split import SplitService

        settings["options"] = _own_options(settings)
        service = (SplitService if "graph" in settings else EngineService)(settings)
    for message in dict.fromkeys(record.getMessage() for record in captured):
        log.warning("%s", message)
    for name in LIBRARIES:  # from now on they may quote prompts
        logging.getLogger(name).handlers = [logging.NullHandler()]
        logging.getLogger(name).propagate = log.isEnabledFor(logging.DEBUG)
    return service


def survey(replicas: list[Data]) -> Survey:
    """Check a model's options against its configs, and estimate its needs. No weights are loaded."""
    _prepare_libraries()
    settings, options = replicas[0], [*map(_own_options, replicas)]
    with captured_logs():  # the worker that loads the model reports them
        with fast_imports():
            from impasto.engine.open_model import open_model
            from impasto.server.worker.diffusion.inputs import ServingInputs
            from impasto.server.worker.diffusion.memory import survey_engine
            from impasto.server.worker.graph.memory import survey_graph
            from impasto.server.worker.graph.split import default_gpu

        processor = open_model(options[0])
        ServingInputs(processor, options[0], settings["plans"], Limits.parse(settings["limits"]))
        if "graph" in settings:
            return survey_graph(replicas, default_gpu(processor))
        return survey_engine(processor, options, settings["device_bytes"])


def _prepare_libraries() -> None:
    warnings.simplefilter("ignore")  # a job's warnings go in its reply
    configure_libraries()
    with fast_imports():
        disable_progress_bars()


def _own_options(settings: Data) -> Data:
    options: Data = settings["options"]
    if "gpus" in settings:
        return options | replica_gpu_options(options.get("device", "auto"), **settings["gpus"])
    return options


def replica_gpu_options(device: str, own: list[int], needed: int, field: str) -> Data:
    """Return the options that confine a replica to its `own` GPUs. An explicit device is shared by all replicas."""
    import torch

    found = torch.cuda.device_count()
    if device not in ("auto", "cuda") or not (found or field == "gpu_ids"):
        return {}
    if found < needed:
        hint = "choose others" if field == "gpu_ids" else "lower it, or share one with --device cuda:0"
        raise RequestError(f"needs {needed} GPUs on this machine, and torch finds {found}; {hint}", field)
    return {"gpu_ids": own} if len(own) > 1 else {"device": f"cuda:{own[0]}"}
