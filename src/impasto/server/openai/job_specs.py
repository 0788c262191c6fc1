"""Turning a body into an order for the worker."""

import hashlib
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request as HttpRequest

from impasto.errors import RequestError
from impasto.request import Request
from impasto.server.http.context import Context, context
from impasto.server.http.forms import read_values
from impasto.server.http.uploads import Loader
from impasto.server.jobs.idempotency import HEADER, Key
from impasto.server.openai.bodies import STRUCTURED, Body, Sampling
from impasto.server.protocol import IMAGE_KEYS, Data, JobSpec

B = TypeVar("B", bound=Body)

# What a client may call the engine's fields. The first is for errors about one that it did not give.
_SPELLINGS = {
    "prompt": ("prompt", "input"),
    "num_outputs_per_prompt": ("n", "num_outputs_per_prompt"),
    "image_path": ("image", "images", "input_reference"),
    "mask_path": ("mask", "mask_image"),
    "cache_config": ("cache_dit_params",),
}
_FOR_THE_SERVICE = ("quality", "seconds")
_LONGEST_KEY = 255


async def read_body(request: HttpRequest, schema: type[B]) -> tuple[B, Key | None]:
    body = schema.parse(_flat(await read_values(request, STRUCTURED)))
    context(request).check_model(body.model)
    if user := body.user or body.safety_identifier:
        request.scope["impasto.user"] = user
    if (text := request.headers.get(HEADER)) is None:
        return body, None
    if not 0 < len(text) <= _LONGEST_KEY:
        raise RequestError(f"should be 1 to {_LONGEST_KEY} characters long", HEADER)
    meaning = [request.scope["path"], body.model_dump(exclude_defaults=True)]
    return body, Key(text, hashlib.sha256(msgspec.msgpack.encode(meaning, order="sorted")).hexdigest())


def _flat(values: Data) -> Data:
    """The SDK merges extra_body into the body, and other clients send it as a field."""
    extra = values.pop("extra_body", None) or {}
    if not isinstance(extra, dict):
        raise RequestError("should be an object of more fields", "extra_body")
    for field, value in extra.items():
        if values.setdefault(field, value) is not value and str(values[field]) != str(value):
            raise RequestError("is given twice, also in extra_body; drop one", field[:100])
    return values


async def order_for(server: Context, body: Sampling, task: str, **delivery: Any) -> JobSpec:
    given = body.given()
    values = {name: value for name, value in given.items() if name in Request.model_fields or name in _FOR_THE_SERVICE}
    names: dict[str, str] = {}
    for field, spellings in _SPELLINGS.items():
        known = [name for name in spellings if name in type(body).model_fields] or [spellings[0]]
        names[field] = next((name for name in known if name in given), known[0])
        if names[field] in given:
            values[field] = given[names[field]]
    if "size" in given:
        values["width"], values["height"] = map(int, given["size"].split("x"))
        names |= {"width": "size", "height": "size"}
    if "seconds" in given and "num_frames" not in given:
        names["num_frames"] = "seconds"
    values["lora"] = server.default_loras if body.lora is None else [choice.given() for choice in body.lora]
    await _load_images(values, names, Loader(server.options))
    return JobSpec(task, values, names, priority=body.priority, **delivery)


async def _load_images(values: Data, names: dict[str, str], loader: Loader) -> None:
    """The engine reads text in these places as a path, so only bytes may arrive there."""
    for field in ("image_path", "mask_path"):
        if field in values:
            values[field] = await loader.pictures(values[field], names[field])
    if extras := values.get("diffusers_kwargs"):
        values["diffusers_kwargs"] = extras = dict(extras)
        for key, value in extras.items():
            if key.endswith(IMAGE_KEYS) and not isinstance(value, int | float | None):
                try:
                    extras[key] = await loader.pictures(value, key)
                except RequestError as error:
                    raise RequestError(str(error), "diffusers_kwargs") from error
