"""The routes that describe the served models, and that list and choose their LoRAs."""

import asyncio
from typing import Annotated, TypeVar

from fastapi import APIRouter, Request
from pydantic import Field

from impasto.errors import RequestError
from impasto.server.errors import ApiError, renamed, unknown_lora
from impasto.server.http.context import Context, ModelInUrl, choose_model, context
from impasto.server.http.openapi import request_docs
from impasto.server.keys import require_admin
from impasto.server.openai.bodies import Body
from impasto.server.openai.job_specs import read_body
from impasto.server.protocol import Data
from impasto.server.routes.admin import NEEDS_ADMIN_FLAG, NewLora, add_lora, has_admin_key, lora_source
from impasto.server.served_model import ServedModel
from impasto.utils.schema import Float, one_or_many

T = TypeVar("T")
router = APIRouter(prefix="/v1")


class LoraDefault(Body):
    """The body of /v1/set_lora."""

    lora_nickname: Annotated[list[str], one_or_many] = Field(description="one name or several; [] for none")
    lora_path: Annotated[list[str | None], one_or_many] | None = Field(
        None, description="with an admin key, the file, folder or hub id to add under each name; null for a known one"
    )
    strength: Annotated[list[Annotated[Float, Field(ge=-100, le=100)]], one_or_many] = Field(
        [1.0], description="one for all, or one for each"
    )
    target: Annotated[list[str], one_or_many] | None = Field(
        None, description="a component, a stage or all: one for all, or one for each (default: as registered)"
    )


@router.get("/models")
async def list_models(request: Request) -> Data:
    """Each served model: what it makes and takes, and its plans, LoRAs and limits. Its aliases follow it."""
    server = context(request)
    return {"object": "list", "data": [_card(server, model, name) for model in server.models for name in model.names]}


@router.get("/models/{model:path}")
async def get_model(request: Request, model: str) -> Data:
    """One model's entry, by its id or an alias."""
    server = context(request)
    return _card(server, server.model_named(model), model)


@router.get("/model_info")
async def model_info(request: Request, model: ModelInUrl) -> Data:
    """A model's id, under the name that SGLang's clients read."""
    return {"model_path": choose_model(request, model).name}


@router.get("/list_loras")
async def list_loras(request: Request, model: ModelInUrl) -> Data:
    """The registered LoRAs, each with its scale in a request that chooses none."""
    return {"object": "list", "data": _loras(choose_model(request, model, "lora"))}


@router.post("/set_lora", openapi_extra=request_docs(LoraDefault, keyed=False))
async def set_lora(request: Request) -> Data:
    """Set the LoRAs of later requests that choose none, until the server stops."""
    require_admin(request)
    model, body, _ = await read_body(request, LoraDefault, "lora")
    names, known = body.lora_nickname, [lora["name"] for lora in _loras(model)]
    if body.lora_path and not has_admin_key(request):
        raise RequestError(f"needs an admin key; {NEEDS_ADMIN_FLAG}, or give only lora_nickname", "lora_path")
    if len(paths := body.lora_path or [None] * len(names)) != len(names):
        raise RequestError(f"has {len(paths)} for {len(names)} LoRAs; give one for each", "lora_path")
    for name, path in zip(names, paths, strict=True):
        if path is None and name not in known:
            raise unknown_lora(name, known, "lora_nickname")
    if len(set(names)) < len(names):
        raise RequestError("names one LoRA twice; give it once", "lora_nickname")
    targets, known_targets = body.target or [""], model.description.get("lora_targets", ["all"])
    for target in targets:
        if target and target not in known_targets:
            raise RequestError(f"this model has no {target[:100]!r}; give one of {', '.join(known_targets)}", "target")
    chosen = zip(names, _for_each(names, body.strength, "strength"), _for_each(names, targets, "target"), strict=True)
    await _add_all(model, {name: path for name, path in zip(names, paths, strict=True) if path is not None})
    model.chosen_loras = [
        {"name": name, "scale": scale} | ({"target": target} if target else {}) for name, scale, target in chosen
    ]
    return await list_loras(request, model.name)


async def _add_all(model: ServedModel, paths: dict[str, str]) -> None:
    """Add all these LoRAs or none. SGLang's clients repeat the path of one that they have added, which is no error."""
    added: list[str] = []
    try:
        for name, path in paths.items():
            entry = model.additions.find("lora", name)
            if not entry or entry.error or entry.addition.source != await asyncio.to_thread(lora_source, path):
                await add_lora(model, NewLora.parse({"name": name, "path": path}))
                added.append(name)
    except (RequestError, ApiError) as error:
        for name in added:
            await model.additions.delete(model.pool, "lora", name)
        raise renamed(error, {"name": "lora_nickname", "path": "lora_path"}) from None


def _for_each(names: list[str], values: list[T], field: str) -> list[T]:
    """Return one value for each name, repeating a single value."""
    if len(values) not in (1, len(names)):
        raise RequestError(f"has {len(values)} for {len(names)} LoRAs; give one for each", field)
    return values * len(names) if len(values) == 1 else values


def _loras(model: ServedModel) -> list[Data]:
    defaults = {lora["name"]: lora for lora in model.default_loras}
    return [lora | defaults.get(lora["name"], {"scale": 0.0}) for lora in model.description.get("loras", [])]


def _card(server: Context, model: ServedModel, name: str) -> Data:
    card: Data = {"id": name, "object": "model", "created": server.started_at, "owned_by": "impasto"}
    if name != model.name:
        card["alias_of"] = model.name
    if server.options.models:
        card["status"] = model.pool.health()
        if model.pool.description is None:  # a model that is still loading must not hide the others
            return card
    limits = model.options.limits | model.description.get("limits", {})
    return card | model.description | {"loras": _loras(model), "limits": limits}
