"""Converting diffusion requests and results to and from payloads that can cross processes."""

import io
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from impasto.errors import RequestError
from impasto.media.image import as_shown
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import Request, storable
from impasto.result import Result
from impasto.utils.schema import Schema


def to_payload(value: object) -> object:
    """Make request values serializable, with images as PNG bytes."""
    if isinstance(value, Schema):
        return to_payload(value.given())
    if isinstance(value, dict):
        return {key: to_payload(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_payload(item) for item in value]
    if isinstance(value, Image.Image):
        as_shown(value).save(file := io.BytesIO(), "PNG", icc_profile=None)
        return file.getvalue()
    if isinstance(value, torch.Generator):
        raise RequestError("has been drawn from, and cannot go to other processes; give seed", "generator")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def request_to_payload(call: ResolvedRequest) -> dict[str, object]:
    """Return a request's keywords for the next process, with its seed fixed and its files read, as they may change."""
    values = call.asked.but(seed=call.request.seed).given()
    if values.pop("prompt_path", None):
        values["prompt"] = call.request.prompt
    if extras := values.get("diffusers_kwargs"):
        suffixes = ("image", "images", "references")
        images = {key: _read_files(value) for key, value in extras.items() if key.endswith(suffixes)}
        values["diffusers_kwargs"] = extras | images
    values |= {field: _read_files(values[field]) for field in ("image_path", "mask_path") if field in values}
    return {key: to_payload(value) for key, value in values.items()}


def _read_files(source: object) -> object:
    if isinstance(source, list):
        return list(map(_read_files, source))
    return Path(source).expanduser().read_bytes() if isinstance(source, str | os.PathLike) else source


def result_to_payload(result: Result) -> dict[str, Any]:
    return {field.name: getattr(result, field.name) for field in fields(result)} | {
        "images": [np.asarray(image) for image in result.images],
        "request": storable(result.request),
        "requests": storable(result.requests),
        "seeds": result.seeds,
    }


def result_from_payload(data: dict[str, Any], original: Request) -> Result:
    """Rebuild a `Result`, taking the input images, tensors and cache plan from the `original` request."""
    inputs = {field: getattr(original, field) for field in ("image_path", "mask_path", "cache_plan")}

    def request(values: dict[str, object]) -> Request:
        return original.but(**{key: value for key, value in values.items() if key != "diffusers_kwargs"} | inputs)

    values = {field.name: data[field.name] for field in fields(Result)}
    values["images"] = [Image.fromarray(pixels) for pixels in data["images"]]
    values["request"], values["requests"] = request(data["request"]), list(map(request, data["requests"]))
    return Result(**values)
