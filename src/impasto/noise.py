"""Log lines of the libraries that are about nothing that a user can change."""

import logging

_TORCHAO_NOISE = ("register_constant()", "Unable to import `torchao`", "only bfloat16 is supported")
_NOISY_AT_IMPORT = ("torch.utils._pytree", "diffusers.quantizers.torchao.torchao_quantizer")


def hush_imports() -> None:
    """Where torchao is installed, these would be logged at every start."""
    for name in _NOISY_AT_IMPORT:
        logging.getLogger(name).addFilter(_not_about_torchao)


def _not_about_torchao(record: logging.LogRecord) -> bool:
    return not any(text in record.getMessage() for text in _TORCHAO_NOISE)
