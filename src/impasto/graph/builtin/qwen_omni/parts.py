"""Loading one of the checkpoint's three models, and leaving the others' weights unread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from impasto.errors import CancelledError
from impasto.graph.builtin.pretrained import hushed, load, loading
from impasto.options import Precision

_CLASSES = {
    "thinker": "Qwen3OmniMoeThinkerForConditionalGeneration",
    "talker": "Qwen3OmniMoeTalkerForConditionalGeneration",
    "code2wav": "Qwen3OmniMoeCode2Wav",
}


def load_part(part: str, model_path: str, device: str, precision: Precision | None) -> tuple[Any, Any]:
    """The model, and the whole checkpoint's configuration."""
    with loading(model_path), hushed():
        config = transformers.Qwen3OmniMoeConfig.from_pretrained(model_path)
    if part == "talker":  # its experts are saved one by one, and only the whole model is known to need them merged
        merge = get_checkpoint_conversion_mapping(config.model_type)
        register_checkpoint_conversion_mapping(_CLASSES[part], merge, overwrite=True)
    kind = getattr(transformers, _CLASSES[part])
    model = load(
        kind, model_path, device, precision, config=getattr(config, f"{part}_config"), key_mapping={rf"^{part}\.": ""}
    )
    return model, config


class CacheBudget:
    """Holds a request back until its KV cache fits beside the others'."""

    def __init__(self, tokens: float) -> None:
        self.tokens = self._free = tokens
        self._changed = threading.Condition()

    @contextmanager
    def hold(self, tokens: int, cancelled: threading.Event) -> Iterator[None]:
        with self._changed:
            while not self._changed.wait_for(lambda: self._free >= tokens, timeout=0.2):
                if cancelled.is_set():
                    raise CancelledError("the request was cancelled")
            self._free -= tokens
        try:
            yield
        finally:
            with self._changed:
                self._free += tokens
                self._changed.notify_all()
