"""The worker's entrance. The libraries' logs are held back until the model is warm, so that a failure is one line."""

import gc
import logging
import sys
import warnings
from logging.handlers import BufferingHandler

from impasto.noise import hush_imports
from impasto.server.errors import log
from impasto.server.protocol import Data, Service

_LIBRARIES = ("diffusers", "transformers", "huggingface_hub")


def load(settings: Data) -> Service:
    warnings.simplefilter("ignore")  # those about a job are in its reply
    hush_imports()
    import diffusers
    import transformers
    from huggingface_hub.utils.tqdm import enable_progress_bars

    diffusers.utils.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():  # downloads are long, and worth a bar
        enable_progress_bars()
    held = BufferingHandler(capacity=1000)
    for name in _LIBRARIES:
        logging.getLogger(name).handlers = [held]
        logging.getLogger(name).propagate = False
    from impasto.server.diffusion.service import EngineService
    from impasto.server.graphs.split import SplitService

    service = (SplitService if "graph" in settings else EngineService)(settings)
    for message in dict.fromkeys(record.getMessage() for record in held.buffer):
        log.warning("%s", message)
    for name in _LIBRARIES:  # from now on they may quote prompts
        logging.getLogger(name).handlers = [logging.NullHandler()]
        logging.getLogger(name).propagate = log.isEnabledFor(logging.DEBUG)
    gc.collect()
    gc.freeze()  # or each full collection would stall the device to walk the libraries' objects
    return service
