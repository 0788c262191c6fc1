"""Converts OpenAI's chat messages to those of the conversation contract, loading their images and audio as bytes."""

from collections.abc import Collection
from typing import Literal

from impasto.errors import RequestError
from impasto.server.http.uploads import Loader, from_base64
from impasto.server.openai.chat.bodies import parse_nested
from impasto.server.protocol import Data
from impasto.utils.schema import Schema

_KINDS = {"text": "text", "image_url": "image", "input_audio": "audio", "audio_url": "audio"}


class _Message(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: object = None
    audio: Data | None = None  # the audio of an earlier reply; only its transcript is used


class _Link(Schema):
    url: str


class _ImageLink(_Link):
    detail: Literal["auto"] = "auto"


class _InputAudio(Schema):
    data: str
    format: str | None = None  # ignored, as the format is read from the file


async def read_messages(messages: list[object], inputs: Collection[str], loader: Loader) -> list[Data]:
    return [await _message(value, f"messages[{n}]", inputs, loader) for n, value in enumerate(messages)]


async def _message(value: object, place: str, inputs: Collection[str], loader: Loader) -> Data:
    message = parse_nested(_Message, value, place)
    if message.audio is not None and message.role != "assistant":
        raise RequestError("is for an earlier reply; send audio as an input_audio part", f"{place}.audio")
    content = (message.audio or {}).get("transcript") if message.content is None else message.content
    if content is None and message.audio:
        raise RequestError(
            "names an audio clip, but the server keeps none; send its words as content", f"{place}.audio"
        )
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list) or not content:
        raise RequestError("should be text, or a list of one or more parts", f"{place}.content")
    parts = [await _part(part, f"{place}.content[{n}]", inputs, loader) for n, part in enumerate(content)]
    return {"role": "system" if message.role == "developer" else message.role, "content": parts}


async def _part(part: object, place: str, inputs: Collection[str], loader: Loader) -> Data:
    if not isinstance(part, dict) or not isinstance(key := part.get("type"), str) or key not in _KINDS:
        raise RequestError(f"should be one of {', '.join(_KINDS)}", f"{place}.type")
    for other in part.keys() - {"type", key}:
        raise RequestError("no such option; drop it", f"{place}.{other[:100]}")
    if inputs and _KINDS[key] not in inputs:
        raise RequestError(f"this model takes no {_KINDS[key]}; send {' or '.join(inputs)}", place)
    value, field = part.get(key), f"{place}.{key}"
    if key == "text":
        if not isinstance(value, str):
            raise RequestError("should be text", field)
        return {"type": "text", "text": value}
    if key == "image_url":
        data = await loader.images(parse_nested(_ImageLink, value, field).url, field)
    elif key == "audio_url":
        data = await loader.load(parse_nested(_Link, value, field).url, field)
    else:
        data = _decode(parse_nested(_InputAudio, value, field).data, field)
    return {"type": _KINDS[key], "data": data, "field": field}


def _decode(text: str, field: str) -> bytes:
    try:
        return from_base64(text)
    except ValueError:
        raise RequestError("is not base64; for a URL, use an audio_url part", f"{field}.data") from None
