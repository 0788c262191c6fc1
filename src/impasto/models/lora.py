"""LoRAs: which ones a request means."""

from collections.abc import Mapping
from typing import Any

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.request import LORA_FIELDS, Request


class LoraShelf:
    def __init__(self, checkpoint: Checkpoint, defaults: Mapping[str, Any]) -> None:
        self.admit(Request.parse(defaults))

    def admit(self, request: Request) -> Request:
        for field in request.given().keys() & set(LORA_FIELDS):
            raise RequestError("LoRAs are not supported; drop it", field)
        return request
