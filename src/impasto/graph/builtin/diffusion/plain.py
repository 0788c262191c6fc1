"""Requests and results as plain data."""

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


def plain_values(value: Any) -> Any:
    """A request, with its images as PNG files in memory."""
    if isinstance(value, Schema):
        return plain_values(value.given())
    if isinstance(value, dict):
        return {key: plain_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_values(item) for item in value]
    if isinstance(value, Image.Image):
        as_shown(value).save(file := io.BytesIO(), "PNG", icc_profile=None)
        return file.getvalue()
    if isinstance(value, torch.Generator):
        raise RequestError("has been drawn from, and cannot go to other processes; give seed", "generator")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def sealed(call: ResolvedRequest) -> dict[str, Any]:
    """A call's keywords for the next process, with its seed and its files' contents, as the files may change."""
    values = call.asked.but(seed=call.request.seed).given()
    if values.pop("prompt_path", None):
        values["prompt"] = call.request.prompt
    if extras := values.get("diffusers_kwargs"):
        files = ("image", "images", "references")
        pictures = {key: _contents(value) for key, value in extras.items() if key.endswith(files)}
        values["diffusers_kwargs"] = extras | pictures
    values |= {field: _contents(values[field]) for field in ("image_path", "mask_path") if field in values}
    return dict(plain_values(values))


def _contents(source: Any) -> Any:
    if isinstance(source, list):
        return list(map(_contents, source))
    return Path(source).expanduser().read_bytes() if isinstance(source, str | os.PathLike) else source


def plain_result(result: Result) -> dict[str, Any]:
    return {field.name: getattr(result, field.name) for field in fields(result)} | {
        "images": [np.asarray(image) for image in result.images],
        "request": storable(result.request),
        "requests": storable(result.requests),
        "seeds": result.seeds,
    }


def result_from(data: dict[str, Any], asked: Request) -> Result:
    """`asked` has what plain data could not carry back: the images, tensors and plan."""
    kept = {field: getattr(asked, field) for field in ("image_path", "mask_path", "cache_plan")}

    def request(values: dict[str, Any]) -> Request:
        return asked.but(**{key: value for key, value in values.items() if key != "diffusers_kwargs"} | kept)

    values = {field.name: data[field.name] for field in fields(Result)}
    values["images"] = [Image.fromarray(pixels) for pixels in data["images"]]
    values["request"], values["requests"] = request(data["request"]), list(map(request, data["requests"]))
    return Result(**values)
