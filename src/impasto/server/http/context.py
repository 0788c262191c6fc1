"""The objects that all routes share, and the choice of a model for a request."""

import time
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from impasto.errors import RequestError
from impasto.server.errors import ApiError
from impasto.server.http.metrics import MODEL_LABEL, ServerMetrics
from impasto.server.jobs.manager import JobManager
from impasto.server.jobs.store import AsyncJobStore
from impasto.server.jobs.webhooks import WebhookSender
from impasto.server.keys import Keys
from impasto.server.options import ServeOptions
from impasto.server.served_model import ServedModel
from impasto.server.tasks import MEDIA_TASKS
from impasto.server.voices import VoiceStore


@dataclass
class Context:
    """The server's long-lived parts, which a route gets with `context(request)`."""

    models: list[ServedModel]  # in the order of the --models file
    options: ServeOptions  # the server's; a model's limits, plans and replicas are in its own `options`
    keys: Keys
    storage: AsyncJobStore
    jobs: JobManager
    metrics: ServerMetrics
    voices: VoiceStore
    webhooks: WebhookSender
    started_at: int = field(default_factory=lambda: int(time.time()))

    def model_named(self, name: str) -> ServedModel:
        """Return the model with this id or alias, or raise a 404."""
        for model in self.models:
            if name in model.names:
                return model
        where = "give a model that name as a model_alias"
        if not self.options.models:
            where = "start the server with that name as a --model-alias"
        message = f"model: is not served here; ask for {_any_of(self.models)}, or {where}"
        raise ApiError(404, "model_not_found", message, "model")


def context(request: Request) -> Context:
    found: Context = request.app.state.context
    return found


async def model_in_url(request: Request, model: str | None = None) -> str | None:
    """Return the URL's ?model=. Without --models it is ignored, as a client or a proxy may always have sent one."""
    return model if context(request).options.models else None


ModelInUrl = Annotated[str | None, Depends(model_in_url)]


def named_model(request: Request, name: str | None) -> ServedModel | None:
    """Return the model that a request names, or None if it names none. Open WebUI sends an empty name at first."""
    return _noted(request, context(request).model_named(name)) if name else None


def choose_model(request: Request, name: str | None, task: str | None = None) -> ServedModel:
    """Return the model that a request names, or else the first that serves `task`, if one is given."""
    server, named = context(request), named_model(request, name)
    if task is None or not server.options.models:  # a lone model's worker says which route to use instead
        return named or _noted(request, server.models[0])
    able = [model for model in server.models if task in model.tasks]
    if named in able:
        return named
    if named or not able:
        cause = f"{named.name} does not serve" if named else "none here serves"
        remedy = f"ask for {_any_of(able)}" if able else "see /v1/models for what each model makes"
        raise RequestError(f"{cause} {request.scope['route'].path}; {remedy}", "model")
    return _noted(request, min(able, key=_has_undeclared_output))


def _has_undeclared_output(model: ServedModel) -> bool:
    """Whether a loaded pipeline does not say what it makes. One that is loading keeps its turn, so no choice varies."""
    return model.pool.description is not None and model.tasks >= MEDIA_TASKS


def _noted(request: Request, model: ServedModel) -> ServedModel:
    request.scope[MODEL_LABEL] = model.label
    return model


def _any_of(models: list[ServedModel]) -> str:
    *others, last = (model.name for model in models)
    return f"{', '.join(others)} or {last}" if others else last
