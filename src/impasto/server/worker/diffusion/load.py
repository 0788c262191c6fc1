"""The worker's entrance. The libraries' logs are held back until the model is warm, so that a failure is one line."""

import logging
import warnings

from impasto.errors import RequestError
from impasto.server.logs import log
from impasto.server.protocol import Data, Service
from impasto.utils.library_logs import LIBRARIES, held_logs, hush_imports, hush_progress_bars


def load(settings: Data) -> Service:
    warnings.simplefilter("ignore")  # those about a job are in its reply
    hush_imports()
    hush_progress_bars()
    with held_logs() as held:
        from impasto.server.worker.diffusion.service import EngineService
        from impasto.server.worker.graph.split import SplitService

        if "gpus" in settings:
            settings["options"] |= own_gpus(settings["options"].get("device", "auto"), **settings["gpus"])
        service = (SplitService if "graph" in settings else EngineService)(settings)
    for message in dict.fromkeys(record.getMessage() for record in held):
        log.warning("%s", message)
    for name in LIBRARIES:  # from now on they may quote prompts
        logging.getLogger(name).handlers = [logging.NullHandler()]
        logging.getLogger(name).propagate = log.isEnabledFor(logging.DEBUG)
    return service


def own_gpus(device: str, own: list[int], needed: int, field: str) -> Data:
    """The options that keep one of a machine's replicas to its `own` GPUs. A named device is shared by them all."""
    import torch

    found = torch.cuda.device_count()
    if device not in ("auto", "cuda") or not (found or field == "gpu_ids"):
        return {}
    if found < needed:
        cure = "choose others" if field == "gpu_ids" else "lower it, or share one with --device cuda:0"
        raise RequestError(f"needs {needed} GPUs on this machine, and torch finds {found}; {cure}", field)
    return {"gpu_ids": own} if len(own) > 1 else {"device": f"cuda:{own[0]}"}
