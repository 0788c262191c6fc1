"""One part of a model as a stage: an engine that holds only that part's weights."""

import logging
import os
import queue
import time
from collections.abc import Generator
from dataclasses import asdict, replace
from typing import Any

import diffusers
import transformers

from impasto.engine.engine import Engine, open_model
from impasto.engine.pipeline.record_replay import Recording
from impasto.errors import RequestError
from impasto.graph.api import Context, stage
from impasto.graph.builtin.diffusion.plain import plain_result, sealed
from impasto.models.devices import choose_device
from impasto.models.partial_load import Part
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.request import CACHE_FIELDS, storable
from impasto.result import Result

_CANCEL_SECONDS = 0.05  # how soon a waiting request notices a cancel
_NAME_FILES = ("image_path", "mask_path", "diffusers_kwargs")  # the result gives these as they were asked


class PartStage:
    def __init__(self, model_path: str, part: Part, options: dict[str, Any], gpu_id: int | None = None) -> None:
        diffusers.utils.logging.disable_progress_bar()
        transformers.logging.disable_progress_bar()
        placed = {} if gpu_id is None else {"device": f"cuda:{gpu_id}"}
        self._part = part
        self._engine = Engine(open_model(options | placed | {"model_path": model_path}), part)
        self._engine.on_lost_rank(lambda error: os._exit(1))  # so that the graph starts this stage again
        self._device = choose_device(self._engine.processor.checkpoint.options.device)
        for library in (diffusers.utils, transformers):  # from now on they may quote prompts; results carry warnings
            library.logging.disable_default_handler()
            library.logging.add_handler(logging.NullHandler())

    @stage(concurrency=64)
    def __call__(self, payload: Any, context: Context) -> Generator[dict[str, Any], None, dict[str, Any]]:
        """The payload is a request's keywords, as for `Engine.submit`. The denoiser's stage yields its progress."""
        if not isinstance(payload, dict):
            raise RequestError("should be a map of a request's options, such as prompt and seed", "payload")
        if self._part == "encode":
            values = {key: value for key, value in payload.items() if key != "priority"}
            payload = {"values": values, "priority": payload.get("priority", 0), "started": time.time()}
        call = self._engine.processor.admit(payload["values"])
        if self._part == "encode":
            named = {key: value for key, value in storable(call.request).items() if key in _NAME_FILES}
            payload |= {"values": sealed(call), "named": named}
        earlier = payload.get("tapes") or [{}] * len(call.request.outputs())
        tapes = [Recording(self._part, self._device, **tape) for tape in earlier]
        result = yield from self._run(call, payload["priority"], tapes, context)
        warnings = list(dict.fromkeys([*payload.get("warnings", []), *result.warnings]))
        metrics = self._metrics(payload.get("metrics", {}), result.metrics)
        if self._part == "decode":
            metrics |= {"total_duration_ms": (time.time() - payload["started"]) * 1000}
            outputs = [output.but(**_caches(call)) for output in result.requests]
            whole = replace(result, request=result.request.but(**_caches(call)), requests=outputs)
            data = plain_result(replace(whole, warnings=warnings, metrics=metrics))
            for request in (data["request"], *data["requests"]):
                request |= payload["named"]
            return data
        return dict(payload) | {"tapes": [tape.plain() for tape in tapes], "warnings": warnings, "metrics": metrics}

    def stats(self) -> dict[str, Any]:
        return self._engine.stats()

    def _run(
        self, call: ResolvedRequest, priority: int, tapes: list[Recording], context: Context
    ) -> Generator[dict[str, Any], None, Result]:
        events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        if self._part != "denoise":
            call = replace(call, request=call.request.but(**dict.fromkeys(CACHE_FIELDS)))
        job = self._engine.submit_call(call, priority, 0, events.put if self._part == "denoise" else None, tapes)
        job.add_done_callback(events.put)
        try:
            while not context.cancelled.is_set():
                try:
                    event = events.get(timeout=_CANCEL_SECONDS)
                except queue.Empty:
                    continue
                if event is job:
                    break
                yield asdict(event)
        finally:
            job.cancel()
        job.warnings = []  # they travel with the result
        return job.result()

    def _metrics(self, earlier: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """The counts and the memory are the denoiser's, and each part's time is all that its process spent."""
        stages = earlier.get("stages", {}) | {self._part: sum(own["stages"].values())}
        return (earlier if self._part == "decode" else own) | {"stages": stages}


def _caches(call: ResolvedRequest) -> dict[str, Any]:
    return {field: getattr(call.request, field) for field in CACHE_FIELDS}
