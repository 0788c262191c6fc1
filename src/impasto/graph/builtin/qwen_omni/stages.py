"""The qwen-omni graph's stage factories, under the names that saved graphs use."""

from collections.abc import Callable

from impasto.graph.builtin.conversation import admit
from impasto.graph.builtin.ends import Routed
from impasto.graph.builtin.qwen_omni.code2wav import Code2Wav
from impasto.graph.builtin.qwen_omni.talker import Talker
from impasto.graph.builtin.qwen_omni.thinker import Thinker

_SUPPORTED_FIELDS = {"chat": ("modalities", "voice", "max_tokens", "temperature", "top_p", "stop", "seed")}

thinker, talker, code2wav = Thinker, Talker, Code2Wav


def intake(voices: list[str]) -> Callable[..., object]:
    def validate(payload: object) -> Routed:
        if admit(payload, _SUPPORTED_FIELDS, ("text", "image", "audio"), voices).speaks:
            return {"request": payload, "route": ["thinker", "talker"], "awaited": ["thinker", "code2wav"]}
        return {"request": payload, "route": ["thinker"], "awaited": ["thinker"]}

    return validate
