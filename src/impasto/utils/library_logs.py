"""Keeps the libraries' log lines, progress bars and unasked downloads out of a user's way."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

LIBRARIES = ("diffusers", "transformers", "huggingface_hub")
_NOISE = ("register_constant()", "Unable to import `torchao`", "only bfloat16 is supported", "CPU gemm_4bit_forward")
_NOISY_AT_IMPORT = (
    "torch.utils._pytree",
    "diffusers.quantizers.torchao.torchao_quantizer",
    "bitsandbytes.backends.cpu.ops",
)
_CPU_KERNEL = "kernels-community/quantization-bitsandbytes"


def hush_imports() -> None:
    """Where torchao and bitsandbytes are installed, diffusers imports them at every start."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or transformers fetches kernels for a model that loads on a GPU
    for name in _NOISY_AT_IMPORT:
        logging.getLogger(name).addFilter(_worth_showing)
    # On some CPUs, bitsandbytes would fetch native code from the hub and run it. A local path stops the search.
    local = os.environ.get("LOCAL_KERNELS", "")
    if f"{_CPU_KERNEL}=" not in local:
        os.environ["LOCAL_KERNELS"] = f"{local}:{_CPU_KERNEL}={os.devnull}".removeprefix(":")


def hush_progress_bars() -> None:
    import diffusers
    import transformers
    from huggingface_hub.utils.tqdm import enable_progress_bars

    diffusers.utils.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():  # downloads are long, and worth a bar
        enable_progress_bars()


@contextmanager
def held_logs() -> Iterator[list[logging.LogRecord]]:
    """Collect the libraries' warnings unshown, so that a failure can be told in one line."""
    held = BufferingHandler(capacity=sys.maxsize)
    held.setLevel(logging.WARNING)
    before = [(logger, logger.handlers, logger.propagate) for logger in map(logging.getLogger, LIBRARIES)]
    for logger, _, _ in before:
        logger.handlers, logger.propagate = [held], False
    try:
        yield held.buffer
    finally:
        for logger, handlers, propagate in before:
            logger.handlers, logger.propagate = handlers, propagate


def _worth_showing(record: logging.LogRecord) -> bool:
    return not any(text in record.getMessage() for text in _NOISE)
