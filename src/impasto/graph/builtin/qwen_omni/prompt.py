"""Turning messages into the thinker's inputs."""

from typing import Any

import numpy as np
from PIL import Image

from impasto.errors import RequestError, one_line
from impasto.graph.builtin.conversation import Conversation, Picture, Sound, Text
from impasto.graph.builtin.sound import Samples, resample

_MARKS = ("image", "audio", "video", "vision_bos", "vision_eos", "audio_bos", "audio_eos")
_TOKENS_A_SECOND = 13


def model_inputs(processor: Any, request: Conversation, max_seq_len: int) -> dict[str, Any]:
    _check(processor, request, max_seq_len)
    messages = [
        {
            "role": message.role,
            "content": [part.given() if isinstance(part, Text) else {"type": part.type} for part in message.content],
        }
        for message in request.messages or ()
    ]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    sounds = [_samples(part, processor.feature_extractor) for part in request.parts if isinstance(part, Sound)]
    pictures = [Image.fromarray(part.pixels) for part in request.parts if isinstance(part, Picture)]
    try:
        return dict(processor(text=text, audio=sounds or None, images=pictures or None, return_tensors="pt"))
    except ValueError as error:
        raise RequestError(f"the model cannot read them ({one_line(error)}); change them", "messages") from error


def _check(processor: Any, request: Conversation, max_seq_len: int) -> None:
    marks = [getattr(processor, f"{name}_token") for name in _MARKS]
    for message in request.messages or ():
        for part in message.content:
            if not isinstance(part, Text) and message.role != "user":
                raise RequestError(f"a {message.role} message holds {part.type}; move it to a user's", "messages")
            if isinstance(part, Text) and (found := [mark for mark in marks if mark in part.text]):
                raise RequestError(f"{found[0]} marks media for this model; take it out of the text", "messages")
    seconds = sum(part.seconds for part in request.parts if isinstance(part, Sound))
    if seconds * _TOKENS_A_SECOND > max_seq_len:
        limit = max_seq_len // _TOKENS_A_SECOND
        raise RequestError(f"hold {seconds:.0f} seconds of audio, and the limit is {limit}; shorten them", "messages")


def _samples(sound: Sound, extractor: Any) -> Samples:
    samples = resample(sound.samples, sound.rate, extractor.sampling_rate)
    return np.pad(samples, (0, max(0, extractor.n_fft - len(samples))))  # a spectrum needs one whole window
