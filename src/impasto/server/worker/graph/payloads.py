"""From an order, which holds files, to a request of the conversation contract, which holds arrays."""

import numpy as np

from impasto.errors import RequestError
from impasto.media.audio import read_audio
from impasto.media.image import read_image
from impasto.server.options import Limits
from impasto.server.protocol import Data, JobSpec


def payload_of(order: JobSpec, limits: Limits) -> Data:
    reader = _Reader(limits)
    payload: Data = order.values | {"task": order.task}
    for field in ("audio", "ref_audio"):
        if field in payload:
            payload[field] = reader.sound(payload[field], order.names.get(field, field))
    if "messages" in payload:
        payload["messages"] = [
            message | {"content": [reader.part(part) for part in message["content"]]} for message in payload["messages"]
        ]
    return payload


class _Reader:
    """For one request, whose audio clips share its limit."""

    def __init__(self, limits: Limits) -> None:
        self._limit = limits.max_audio_length
        self._seconds = 0.0

    def part(self, part: Data) -> Data:
        if part["type"] == "image":
            return {"type": "image", "pixels": np.array(read_image(part["data"], part["field"]))}
        if part["type"] == "audio":
            return {"type": "audio"} | self.sound(part["data"], part["field"])
        return part

    def sound(self, data: bytes, field: str) -> Data:
        sound = read_audio(data, field, self._limit)
        self._seconds += sound.samples.shape[1] / sound.rate
        if self._seconds > self._limit:
            raise RequestError(f"takes the request's audio over the limit of {self._limit:g} seconds; send less", field)
        return {"samples": sound.samples[0], "rate": sound.rate}
