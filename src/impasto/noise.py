"""Log lines and progress bars of the libraries that are about nothing that a user can change."""

import logging
import sys

LIBRARIES = ("diffusers", "transformers", "huggingface_hub")
_TORCHAO_NOISE = ("register_constant()", "Unable to import `torchao`", "only bfloat16 is supported")
_NOISY_AT_IMPORT = ("torch.utils._pytree", "diffusers.quantizers.torchao.torchao_quantizer")


def hush_imports() -> None:
    """Where torchao is installed, these would be logged at every start."""
    for name in _NOISY_AT_IMPORT:
        logging.getLogger(name).addFilter(_not_about_torchao)


def hush_progress_bars() -> None:
    import diffusers
    import transformers
    from huggingface_hub.utils.tqdm import enable_progress_bars

    diffusers.utils.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():  # downloads are long, and worth a bar
        enable_progress_bars()


def _not_about_torchao(record: logging.LogRecord) -> bool:
    return not any(text in record.getMessage() for text in _TORCHAO_NOISE)
