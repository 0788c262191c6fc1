"""The routes that describe the served models, and that list and choose their LoRAs."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, TypeVar

from fastapi import APIRouter, Request
from pydantic import Field

from impasto.errors import RequestError
from impasto.server.errors import unknown_lora
from impasto.server.http.context import Context, choose_model, context
from impasto.server.http.openapi import request_docs
from impasto.server.keys import require_admin
from impasto.server.openai.bodies import Body
from impasto.server.openai.job_specs import read_body
from impasto.server.protocol import Data
from impasto.server.served_model import ServedModel
from impasto.utils.schema import Float, one_or_many

T = TypeVar("T")
router = APIRouter(prefix="/v1")


class LoraDefault(Body):
    """The body of /v1/set_lora."""

    unsupported: ClassVar[Mapping[str, str]] = {"lora_path": "only the operator registers LoRAs; give lora_nickname"}

    lora_nickname: Annotated[list[str], one_or_many] = Field(description="one name or several; [] for none")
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
    return _card(context(request), choose_model(request, model), model)


@router.get("/model_info")
async def model_info(request: Request, model: str | None = None) -> Data:
    """A model's id, under the name that SGLang's clients read."""
    return {"model_path": choose_model(request, model).name}


@router.get("/list_loras")
async def list_loras(request: Request, model: str | None = None) -> Data:
    """The registered LoRAs, each with its scale in a request that chooses none."""
    return {"object": "list", "data": _loras(choose_model(request, model, "lora"))}


@router.post("/set_lora", openapi_extra=request_docs(LoraDefault, keyed=False))
async def set_lora(request: Request) -> Data:
    """Set the LoRAs of later requests that choose none, until the server stops."""
    require_admin(request)
    model, body, _ = await read_body(request, LoraDefault, "lora")
    names, known = body.lora_nickname, [lora["name"] for lora in _loras(model)]
    for name in names:
        if name not in known:
            raise unknown_lora(name, known, "lora_nickname")
    if len(set(names)) < len(names):
        raise RequestError("names one LoRA twice; give it once", "lora_nickname")
    targets, known_targets = body.target or [""], model.description.get("lora_targets", ["all"])
    for target in targets:
        if target and target not in known_targets:
            raise RequestError(f"this model has no {target[:100]!r}; give one of {', '.join(known_targets)}", "target")
    chosen = zip(names, _for_each(names, body.strength, "strength"), _for_each(names, targets, "target"), strict=True)
    model.chosen_loras = [
        {"name": name, "scale": scale} | ({"target": target} if target else {}) for name, scale, target in chosen
    ]
    return await list_loras(request, model.name)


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
