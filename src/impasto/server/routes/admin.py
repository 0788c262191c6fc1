"""The routes with which an admin adds LoRAs and plans to a running server, lists them and deletes them."""

import asyncio
import os
import re
import uuid
from typing import Annotated, ClassVar, Literal, Self, TypeVar

from fastapi import APIRouter, Request
from pydantic import Field, WithJsonSchema, field_validator, model_validator

from impasto.errors import RequestError
from impasto.request import MAX_LORAS
from impasto.server.additions.catalog import Entry
from impasto.server.errors import ApiError, renamed
from impasto.server.http.context import choose_model, context
from impasto.server.http.openapi import request_docs
from impasto.server.keys import require_admin
from impasto.server.openai.bodies import Body, Exclusive
from impasto.server.openai.job_specs import read_body
from impasto.server.protocol import Addition, Data
from impasto.server.served_model import ServedModel
from impasto.utils.files import MAX_TEXT_BYTES, read_bytes
from impasto.utils.schema import Float

router = APIRouter(prefix="/v1")

Kind = Literal["lora", "plan"]
_File = Annotated[object, WithJsonSchema({"type": "string", "format": "binary"})]
NEEDS_ADMIN_FLAG = "start the server with --admin-key, or with an admin in --api-keys"


class NewAddition(Body):
    """The base of the bodies that add a LoRA or a plan."""

    exclusive: ClassVar[Exclusive] = (("file", "path"),)

    name: str = Field(description="by which requests choose it")
    file: _File = Field(None, description="an upload, within --max-body-mb")
    path: str | None = Field(None, min_length=1, max_length=4096, description="a file on the server, which is copied")

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
            raise ValueError("should be up to 64 letters, digits and ._-, and not start with . or -")
        return name

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.file is None and self.path is None:
            raise RequestError("is required, unless you give path; upload it in a multipart form", "file")
        if not isinstance(self.file, bytes | None):
            raise RequestError("should be an uploaded file; for one on the server, give path", "file")
        return self


class NewPlan(NewAddition):
    """The body of POST /v1/plans."""


class NewLora(NewAddition):
    """The body of POST /v1/loras."""

    exclusive: ClassVar[Exclusive] = (*NewAddition.exclusive, ("file", "weight_name"))

    path: str | None = Field(None, min_length=1, max_length=4096, description="a server's file or folder, or a hub id")
    weight_name: str = Field("", max_length=1024, description="the file within the folder or hub id")
    scale: Float = Field(0.0, ge=-100, le=100, description="in a request that has no lora field")
    target: str = Field("", max_length=100, description="a component, a stage or all")


B = TypeVar("B", bound=NewAddition)


@router.post("/loras", openapi_extra=request_docs(NewLora, keyed=False))
async def create_lora(request: Request) -> Data:
    """Add a LoRA, which requests then choose with `lora`. It needs an admin key."""
    model, body = await _read(request, NewLora)
    return _describe(model, await add_lora(model, body))


@router.post("/plans", openapi_extra=request_docs(NewPlan, keyed=False))
async def create_plan(request: Request) -> Data:
    """Add a plan, which requests then choose with `quality`. It needs an admin key."""
    model, body = await _read(request, NewPlan)
    data = body.file if body.path is None else await asyncio.to_thread(_read_plan, body.path)
    return _describe(model, await _add(model, Addition(uuid.uuid4().hex, "plan", body.name, ""), body, data))


@router.get("/loras")
async def list_added_loras(request: Request, model: str | None = None) -> Data:
    """The added LoRAs, including those that failed to load at a later start. It needs an admin key."""
    return _list(request, model, "lora")


@router.get("/plans")
async def list_added_plans(request: Request, model: str | None = None) -> Data:
    """The added plans, including those that failed to load at a later start. It needs an admin key."""
    return _list(request, model, "plan")


@router.delete("/loras/{name}")
async def delete_lora(request: Request, name: str, model: str | None = None) -> Data:
    """Delete an added LoRA that no unfinished job names. It needs an admin key."""
    return await _delete(request, model, "lora", name)


@router.delete("/plans/{name}")
async def delete_plan(request: Request, name: str, model: str | None = None) -> Data:
    """Delete an added plan that no unfinished job names. It needs an admin key."""
    return await _delete(request, model, "plan", name)


def has_admin_key(request: Request) -> bool:
    """Without one, every caller counts as an admin, and none of them may name a file on the server."""
    options = context(request).options
    return bool(options.admin_key or options.api_keys)


async def add_lora(model: ServedModel, body: NewLora) -> Entry:
    if body.file is not None and not body.target and "transformer_2" in model.description.get("lora_targets", ()):
        cause = "is needed, as this model has two experts, and an upload has no file name to tell which it is for"
        raise RequestError(f"{cause}; give transformer, transformer_2 or all", "target")
    if body.scale and len(model.default_loras) >= MAX_LORAS:  # or every request that chooses none would be refused
        raise RequestError(f"{MAX_LORAS} LoRAs are on by default already, which is the most; leave it at 0", "scale")
    source = "" if body.path is None else await asyncio.to_thread(lora_source, body.path)
    addition = Addition(uuid.uuid4().hex, "lora", body.name, source, body.weight_name, body.target, body.scale)
    entry = await _add(model, addition, body, body.file)
    if model.chosen_loras is not None and body.scale and entry.card:
        model.chosen_loras = [*model.chosen_loras, entry.card]
    return entry


def lora_source(path: str) -> str:
    """Return a path that holds in any working directory. A hub id, with or without a file, stays as it is."""
    if os.path.exists(absolute := os.path.abspath(os.path.expanduser(path))):
        return absolute
    if path.startswith(("/", "~", ".")):
        raise RequestError("the server has no such file or folder; check it", "path")
    return path


def _require_admin_key(request: Request) -> None:
    if not has_admin_key(request):
        raise ApiError(403, "admin_key_required", f"this needs an admin key, and there is none; {NEEDS_ADMIN_FLAG}")
    require_admin(request)


async def _read(request: Request, schema: type[B]) -> tuple[ServedModel, B]:
    _require_admin_key(request)
    model, body, _ = await read_body(request, schema, "lora")
    await context(request).storage.confirm()
    return model, body


def _read_plan(path: str) -> bytes:
    if not os.path.isfile(os.path.expanduser(path)):
        raise RequestError("the server has no such file; check it", "path")
    try:
        return read_bytes(path, "path", MAX_TEXT_BYTES)
    except RequestError as error:
        raise RequestError(error.reason.replace(path, "the file"), "path") from None


async def _add(model: ServedModel, addition: Addition, body: NewAddition, data: object) -> Entry:
    assert isinstance(data, bytes | None)
    try:
        return await model.additions.add(model.pool, addition, data)
    except ApiError as error:
        raise renamed(error, {} if body.file is None else {"path": "file"}) from None  # a worker sees only paths


def _list(request: Request, name: str | None, kind: Kind) -> Data:
    _require_admin_key(request)
    model = choose_model(request, name, "lora")
    return {"object": "list", "data": [_describe(model, entry) for entry in model.additions.entries(kind)]}


async def _delete(request: Request, model_name: str | None, kind: Kind, name: str) -> Data:
    _require_admin_key(request)
    model = choose_model(request, model_name, "lora")
    await context(request).storage.confirm()
    entry = await model.additions.delete(model.pool, kind, name)
    if kind == "lora" and model.chosen_loras and not entry.is_hidden:
        model.chosen_loras = [lora for lora in model.chosen_loras if lora["name"] != name]
    return {"object": f"{kind}.deleted", "model": model.name, "name": name, "deleted": True}


def _describe(model: ServedModel, entry: Entry) -> Data:
    status = "failed" if entry.error else "ready" if entry.card else "loading"
    facts = {"object": entry.addition.kind, "model": model.name, "name": entry.addition.name}
    return (
        facts
        | (entry.card or {})
        | {"created_at": int(entry.stored.created_at), "status": status, "error": entry.error}
    )
