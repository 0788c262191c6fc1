"""Loading one of Qwen3-Omni's three submodels by itself, and bounding its KV cache."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import transformers
from transformers import PretrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from impasto.errors import CancelledError
from impasto.graph.builtin.pretrained import load_model, loading, quiet_transformers
from impasto.options import Precision

_CLASSES = {
    "thinker": "Qwen3OmniMoeThinkerForConditionalGeneration",
    "talker": "Qwen3OmniMoeTalkerForConditionalGeneration",
    "code2wav": "Qwen3OmniMoeCode2Wav",
}


def load_submodel(
    name: str, model_path: str, device: str, precision: Precision | None
) -> tuple[PreTrainedModel, PretrainedConfig]:
    """Return one submodel and the whole checkpoint's config, leaving the other submodels' weights unread."""
    model_path = os.path.expanduser(model_path)
    with loading(model_path), quiet_transformers():
        config = transformers.Qwen3OmniMoeConfig.from_pretrained(model_path)
    if name == "talker":  # its experts are saved separately, and transformers merges them only for the whole model
        merge = get_checkpoint_conversion_mapping(config.model_type)
        register_checkpoint_conversion_mapping(_CLASSES[name], merge, overwrite=True)
    options = {"config": getattr(config, f"{name}_config"), "key_mapping": {rf"^{name}\.": ""}}
    return load_model(getattr(transformers, _CLASSES[name]), model_path, device, precision, **options), config


class KVCacheBudget:
    """Makes a request wait until its KV cache fits beside those of the running requests."""

    def __init__(self, tokens: float) -> None:
        self.tokens = self._free = tokens
        self._changed = threading.Condition()

    @contextmanager
    def reserve(self, tokens: int, cancelled: threading.Event) -> Iterator[None]:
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
