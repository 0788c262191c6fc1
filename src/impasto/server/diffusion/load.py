"""The worker's entrance. The libraries' logs are held back until the model is warm, so that a failure is one line."""

import gc
import logging
import warnings
from logging.handlers import BufferingHandler

from impasto.noise import LIBRARIES, hush_imports, hush_progress_bars
from impasto.server.errors import log
from impasto.server.protocol import Data, Service


def load(settings: Data) -> Service:
    warnings.simplefilter("ignore")  # those about a job are in its reply
    hush_imports()
    hush_progress_bars()
    held = BufferingHandler(capacity=1000)
    for name in LIBRARIES:
        logging.getLogger(name).handlers = [held]
        logging.getLogger(name).propagate = False
    from impasto.server.diffusion.service import EngineService
    from impasto.server.graphs.split import SplitService

    service = (SplitService if "graph" in settings else EngineService)(settings)
    for message in dict.fromkeys(record.getMessage() for record in held.buffer):
        log.warning("%s", message)
    for name in LIBRARIES:  # from now on they may quote prompts
        logging.getLogger(name).handlers = [logging.NullHandler()]
        logging.getLogger(name).propagate = log.isEnabledFor(logging.DEBUG)
    gc.collect()
    gc.freeze()  # or each full collection would stall the device to walk the libraries' objects
    return service
