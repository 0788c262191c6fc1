"""The entry point through which the worker loads a diffusion model."""

import logging
import warnings

from impasto.errors import RequestError
from impasto.server.logs import log
from impasto.server.protocol import Data, Service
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
    warnings.simplefilter("ignore")  # a job's warnings go in its reply
    configure_libraries()
    with fast_imports():
        disable_progress_bars()
    with captured_logs() as captured, loading_warnings_in(captured):
        with fast_imports():
            from impasto.server.worker.diffusion.service import EngineService
            from impasto.server.worker.graph.split import SplitService

        if "gpus" in settings:
            settings["options"] |= replica_gpu_options(settings["options"].get("device", "auto"), **settings["gpus"])
        service = (SplitService if "graph" in settings else EngineService)(settings)
    for message in dict.fromkeys(record.getMessage() for record in captured):
        log.warning("%s", message)
    for name in LIBRARIES:  # from now on they may quote prompts
        logging.getLogger(name).handlers = [logging.NullHandler()]
        logging.getLogger(name).propagate = log.isEnabledFor(logging.DEBUG)
    return service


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
