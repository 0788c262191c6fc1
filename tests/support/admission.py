"""A request's way from an HTTP body to the pipeline's arguments, through the server's own code but with no server."""

import asyncio
import base64
from pathlib import Path
from types import SimpleNamespace

import httpx
import msgspec
from starlette.requests import Request

from impasto.server.openai import bodies
from impasto.server.openai.job_specs import job_spec_for, read_body
from impasto.server.options import ServeOptions
from impasto.server.protocol import JobSpec
from impasto.server.worker.diffusion.inputs import ServingInputs
from impasto.server.worker.diffusion.redaction import Redactor

ROUTES = {
    "/v1/images/generations": (bodies.ImageGeneration, "image"),
    "/v1/images/edits": (bodies.ImageEdit, "image"),
    "/v1/videos": (bodies.VideoCreation, "video"),
    "/v1/audio/generate": (bodies.AudioGeneration, "audio"),
}


def url_of(file):
    """Return bytes, or a file's contents, as a data: URL."""
    data = file if isinstance(file, bytes) else Path(file).read_bytes()
    return "data:application/octet-stream;base64," + base64.b64encode(data).decode()


def plain_model(**options):
    """Return what `job_spec_for` needs of a served model that has no LoRAs and no additions."""
    additions = SimpleNamespace(ids_for=lambda values: [], hold_until=lambda task, ids: None)
    return SimpleNamespace(options=ServeOptions.parse(options), label=None, default_loras=[], additions=additions)


def spec_of(route, content, kind, **options):
    """Return the job that the HTTP process makes of a body, as the worker receives it."""
    model = plain_model(**options)
    server = SimpleNamespace(options=model.options, models=[model], model_named=lambda name: model)
    app = SimpleNamespace(state=SimpleNamespace(context=server))
    headers = [(b"content-type", kind.encode())]
    scope = {"type": "http", "path": route, "query_string": b"", "headers": headers, "app": app}

    async def receive():
        return {"type": "http.request", "body": content}

    async def make():
        _, body, _ = await read_body(Request(scope, receive), *ROUTES[route])
        return await job_spec_for(model, body, ROUTES[route][1])

    return msgspec.msgpack.decode(msgspec.msgpack.encode(asyncio.run(make())), type=JobSpec)


def admitted(processor, route, options=None, **body):
    """Return the request for `Engine.submit_call`. `body` is httpx's json, data or files; `options` are `serve`'s."""
    sent = httpx.Request("POST", f"http://localhost{route}", **body)
    spec = spec_of(route, sent.read(), sent.headers["content-type"], **options or {})
    with Redactor("model", processor.checkpoint, {}).errors(spec):
        inputs = ServingInputs(processor, {}, {}, ServeOptions.parse(options or {}))
        inputs.precheck(spec)
        return inputs.admit(spec)
