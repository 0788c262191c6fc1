"""Importing the Hugging Face libraries: quickly, with no unrequested downloads of native code, and with no noise."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from impasto.errors import ImpastoWarning

LIBRARIES = ("diffusers", "transformers", "huggingface_hub")
# diffusers imports torchao and bitsandbytes wherever they are installed, and these loggers then warn at every start.
_NOISY_LOGGERS = (
    "torch.utils._pytree",
    "diffusers.quantizers.torchao.torchao_quantizer",
    "diffusers.models.modeling_utils",
    "bitsandbytes.backends.cpu.ops",
)
_NOISE = (
    *("register_constant()", "Unable to import `torchao`", "only bfloat16 is supported", "CPU gemm_4bit_forward"),
    "kept in float32: [].",  # whenever a model is cast, as SDXL's VAE is in each run
)
_CPU_KERNEL = "kernels-community/quantization-bitsandbytes"
_LARGE_IMPORT = 500  # modules; torch alone has about a thousand


def configure_libraries() -> None:
    """Prepare this process to import diffusers and transformers: block kernel downloads, and filter import noise.

    The libraries read both switches only from the environment, as they are imported. A user's own value is kept.
    """
    # transformers would fetch kernels from the hub for a model that it loads on a GPU.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    # On some CPUs, importing bitsandbytes fetches native code from the hub and runs it. A local path stops that.
    local = os.environ.get("LOCAL_KERNELS", "")
    if f"{_CPU_KERNEL}=" not in local:
        os.environ["LOCAL_KERNELS"] = f"{local}:{_CPU_KERNEL}={os.devnull}".removeprefix(":")
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).addFilter(_worth_showing)


def disable_progress_bars() -> None:
    """Turn off the libraries' progress bars, except those of downloads on a terminal."""
    import diffusers
    import transformers
    from huggingface_hub.utils.tqdm import enable_progress_bars

    diffusers.utils.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        enable_progress_bars()


@contextmanager
def captured_logs() -> Iterator[list[logging.LogRecord]]:
    """Capture the libraries' warnings instead of printing them, so that a failure can be reported in one line."""
    captured = BufferingHandler(capacity=sys.maxsize)
    captured.setLevel(logging.WARNING)
    before = [(logger, logger.handlers, logger.propagate) for logger in map(logging.getLogger, LIBRARIES)]
    for logger, _, _ in before:
        logger.handlers, logger.propagate = [captured], False
    try:
        yield captured.buffer
    finally:
        for logger, handlers, propagate in before:
            logger.handlers, logger.propagate = handlers, propagate


@contextmanager
def loading_warnings_in(records: list[logging.LogRecord]) -> Iterator[None]:
    """Add the warnings that loading a model raises to `records`, and ignore all others. A job's are in its result."""
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("always", category=ImpastoWarning, module=r"impasto\.models\.")
        warnings.filterwarnings("always", "performance_mode: no ", ImpastoWarning)  # the warm-up's
        warnings.showwarning = lambda message, *_, **__: records.append(logging.makeLogRecord({"msg": str(message)}))
        yield


def _worth_showing(record: logging.LogRecord) -> bool:
    return not any(text in record.getMessage() for text in _NOISE)


@contextmanager
def fast_imports(*, freeze: bool = True) -> Iterator[None]:
    """Pause garbage collection during imports, which create about a million objects that never become garbage.

    With `freeze`, all that is alive after a large import is exempt from later collections, including those at exit.
    Use it only in Impasto's own processes, and put nothing but imports in the block: a frozen cycle is never freed.
    """
    was_enabled, modules_before = gc.isenabled(), len(sys.modules)
    if was_enabled:  # or another thread that is leaving this block could be overruled for good
        gc.disable()
    try:
        yield
    finally:
        if freeze and len(sys.modules) - modules_before > _LARGE_IMPORT:
            gc.freeze()
        if was_enabled:
            gc.enable()
