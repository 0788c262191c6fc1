"""The stage of the diffusion graph, and the payloads in which requests and results cross between processes."""

import io
import logging
import os
import queue
import time
from collections.abc import Generator, Mapping
from dataclasses import asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from impasto.engine.engine import Engine
from impasto.engine.open_model import open_model
from impasto.engine.pipeline.record_replay import Recording
from impasto.errors import RequestError
from impasto.graph.api import Context, stage
from impasto.media.image import as_shown
from impasto.models.devices import choose_device
from impasto.models.partial_load import Part
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import ACCELERATOR_FIELDS, MEDIA_FIELDS, Request, map_files, storable
from impasto.result import Result
from impasto.utils.schema import Schema

_CANCEL_POLL_SECONDS = 0.05  # how soon a waiting request notices a cancel
_FILE_FIELDS = (*MEDIA_FIELDS, "diffusers_kwargs")  # a result reports these as given, not as contents


class PartStage:
    """Runs one part of a model (encode, denoise or decode) on an engine that holds only that part's weights."""

    def __init__(self, model_path: str, part: Part, options: dict[str, object], gpu_id: int | None = None) -> None:
        diffusers.utils.logging.disable_progress_bar()
        transformers.logging.disable_progress_bar()
        device = {} if gpu_id is None else {"device": f"cuda:{gpu_id}"}
        self._part = part
        self._engine = Engine(open_model(options | device | {"model_path": model_path}), part)
        self._engine.on_lost_rank(lambda error: os._exit(1))  # the graph then restarts this stage
        self._device = choose_device(self._engine.processor.checkpoint.options.device)
        for library in (diffusers.utils, transformers):  # their logs may quote prompts; results carry the warnings
            library.logging.disable_default_handler()
            library.logging.add_handler(logging.NullHandler())

    @stage(concurrency=64)
    def __call__(self, payload: Any, context: Context) -> Generator[object, None, dict[str, object]]:
        """Run this part. `encode` takes the keywords of `Engine.submit`, and `denoise` yields its progress."""
        if not isinstance(payload, dict):
            raise RequestError("should be a map of a request's options, such as prompt and seed", "payload")
        if self._part == "encode":
            values = {key: value for key, value in payload.items() if key != "priority"}
            payload = {"values": values, "priority": payload.get("priority", 0), "started": time.time()}
        call = self._engine.processor.admit(payload["values"])
        if self._part == "encode":
            file_fields = {key: value for key, value in storable(call.request).items() if key in _FILE_FIELDS}
            payload |= {"values": request_to_payload(call), "file_fields": file_fields}
        earlier = payload.get("recordings") or [{}] * len(call.request.outputs())
        recordings = [Recording(self._part, self._device, **recording) for recording in earlier]
        result = yield from self._run(call, payload["priority"], recordings, context)
        warnings = list(dict.fromkeys([*payload.get("warnings", []), *result.warnings]))
        metrics = self._merge_metrics(payload.get("metrics", {}), result.metrics)
        if self._part == "decode":
            metrics |= {"total_duration_ms": (time.time() - payload["started"]) * 1000}
            accelerators = {field: getattr(call.request, field) for field in ACCELERATOR_FIELDS}  # `_run` cleared them
            outputs = [output.but(**accelerators) for output in result.requests]
            whole = replace(result, request=result.request.but(**accelerators), requests=outputs)
            data = _result_to_payload(replace(whole, warnings=warnings, metrics=metrics))
            for request in (data["request"], *data["requests"]):
                request |= payload["file_fields"]
            return data
        recorded = [recording.to_payload() for recording in recordings]
        return dict(payload) | {"recordings": recorded, "warnings": warnings, "metrics": metrics}

    def stats(self) -> Mapping[str, object]:
        return self._engine.stats()

    def _run(
        self, call: ResolvedRequest, priority: int, recordings: list[Recording], context: Context
    ) -> Generator[object, None, Result]:
        events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        if self._part != "denoise":
            call = replace(call, request=call.request.but(**dict.fromkeys(ACCELERATOR_FIELDS)))
        job = self._engine.submit_call(call, priority, 0, events.put if self._part == "denoise" else None, recordings)
        job.add_done_callback(events.put)
        try:
            while not context.cancelled.is_set():
                try:
                    event = events.get(timeout=_CANCEL_POLL_SECONDS)
                except queue.Empty:
                    continue
                if event is job:
                    break
                yield asdict(event)
        finally:
            job.cancel()
        job.warnings = []  # the result takes them to the next stage, so they are not emitted here
        return job.result()

    def _merge_metrics(self, earlier: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """Keep the denoiser's counts and memory, and record each part's time as the total for its process."""
        stages = earlier.get("stages", {}) | {self._part: sum(own["stages"].values())}
        return (earlier if self._part == "decode" else own) | {"stages": stages}


def to_payload(value: object) -> object:
    """Make request values serializable, with images as PNG bytes."""
    if isinstance(value, Schema):
        return to_payload(value.given())
    if isinstance(value, dict):
        return {key: to_payload(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_payload(item) for item in value]
    if is_dataclass(value):  # a condition, which the next process builds again
        return to_payload({field.name: getattr(value, field.name) for field in fields(value) if field.init})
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
        values["diffusers_kwargs"] = {key: map_files(key, value, _read_files) for key, value in extras.items()}
    values |= {field: _read_files(values[field]) for field in MEDIA_FIELDS if field in values}
    return {key: to_payload(value) for key, value in values.items()}


def _read_files(source: object) -> object:
    if isinstance(source, list):
        return list(map(_read_files, source))
    if not isinstance(source, str | os.PathLike):
        return source
    path = Path(source).expanduser()
    return path.absolute() if path.is_dir() else path.read_bytes()  # a folder of frames is read again by each process


def _result_to_payload(result: Result) -> dict[str, Any]:
    return {field.name: getattr(result, field.name) for field in fields(result)} | {
        "images": [np.asarray(image) for image in result.images],
        "request": storable(result.request),
        "requests": storable(result.requests),
        "seeds": result.seeds,
    }


def result_from_payload(data: dict[str, Any], original: Request) -> Result:
    """Rebuild a `Result`, taking the input images, tensors and cache plan from the `original` request."""
    inputs = {field: getattr(original, field) for field in (*MEDIA_FIELDS, "cache_plan")}

    def request(values: dict[str, object]) -> Request:
        return original.but(**{key: value for key, value in values.items() if key != "diffusers_kwargs"} | inputs)

    values = {field.name: data[field.name] for field in fields(Result)}
    values["images"] = [Image.fromarray(pixels) for pixels in data["images"]]
    values["request"], values["requests"] = request(data["request"]), list(map(request, data["requests"]))
    return Result(**values)
