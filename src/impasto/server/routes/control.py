"""The operator's routes: health, metrics, sleep and wake-up, and the caller's key."""

import asyncio
from collections.abc import Awaitable, Collection

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from impasto.errors import RequestError
from impasto.server.errors import cannot_sleep
from impasto.server.http.context import ModelInUrl, context, named_model
from impasto.server.http.forms import read_values
from impasto.server.http.openapi import response_docs
from impasto.server.keys import caller, require_admin
from impasto.server.openai.job_specs import with_model
from impasto.server.pool.replica_pool import ReplicaPool
from impasto.server.pool.residency.pool import SwappablePool
from impasto.server.protocol import Data
from impasto.server.served_model import ServedModel

router = APIRouter()
_IN_SERVICE = ("ok", "asleep", "degraded")


@router.api_route("/health", methods=["HEAD"], include_in_schema=False)
@router.get("/health")
async def health(request: Request, model: ModelInUrl) -> JSONResponse:
    """200 while a warm worker lives and jobs can be stored, and otherwise 503. It needs no key."""
    server, named = context(request), named_model(request, model)
    if named or not server.options.models:
        body = _model_health((named or server.models[0]).pool)
    else:
        models = {each.name: _model_health(each.pool) for each in server.models}
        body = {"status": _overall_status([each.pool for each in server.models]), "models": models}
    if await server.storage.check():
        body["status"] = "storage_failed"
    return JSONResponse(body, 200 if body["status"] in _IN_SERVICE else 503)


def _model_health(pool: ReplicaPool) -> Data:
    body: Data = {"status": pool.health()}
    if isinstance(pool, SwappablePool):
        body["residency"] = pool.residency
    if down := [stage for replica in pool.replicas.values() for stage in replica.stages_down]:
        body["stages_down"] = list(dict.fromkeys(down))
    if symptoms := pool.symptoms:
        body["stuck"] = symptoms
    if pool.specs.pooled:
        body["replicas"] = pool.replica_counts
    return body


def _overall_status(pools: Collection[ReplicaPool]) -> str:
    """Return the status for a load balancer. A new server waits for all its models, and then one in service will do."""
    if any(pool.health() == "loading" and not _is_stranded(pool) for pool in pools):
        return "loading"
    states = [pool.health() for pool in pools]
    if not (serving := [state for state in states if state in _IN_SERVICE]):
        return states[0]
    if len(serving) < len(states):
        return "degraded"
    return "asleep" if set(states) == {"asleep"} else "ok"


def _is_stranded(pool: ReplicaPool) -> bool:
    """Whether the cluster has no room for any replica, so that the model may never load."""
    return bool(pool.replicas) and all(replica.worker.stranded for replica in pool.replicas.values())


@router.get("/metrics", response_class=Response, responses=response_docs("text/plain"))
async def metrics(request: Request) -> Response:
    """Figures for Prometheus."""
    return Response(await context(request).metrics.render(), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/key")
async def get_key(request: Request) -> Data:
    """The name of the key that sent this request, if it has one, and whether it is an admin's."""
    holder = caller(request)
    return {"object": "key", "name": holder.name or None, "admin": holder.is_admin, "weight": holder.weight}


@router.post("/sleep")
async def sleep(request: Request, model: str | None = None) -> JSONResponse:
    """Let accepted jobs finish, then move the weights off the device: of one model, or of all that can sleep."""
    require_admin(request)
    named = await _read_model(request)
    if not (models := [each for each in ([named] if named else context(request).models) if not each.is_graph]):
        raise cannot_sleep()  # now, as `pool.sleep` would reject other requests meanwhile
    await _finish_all([each.pool.sleep() for each in models])
    return await health(request, named.name if named else None)


@router.post("/wake_up")
async def wake_up(request: Request, model: str | None = None) -> JSONResponse:
    """Move the weights back, and run the jobs that have waited: of one model, or of all."""
    require_admin(request)
    named = await _read_model(request)
    await _finish_all(
        [each.pool.wake() for each in ([named] if named else context(request).models) if not each.is_graph]
    )
    return await health(request, named.name if named else None)


async def _read_model(request: Request) -> ServedModel | None:
    """Return the model that the URL or the body names, and refuse any other option."""
    values = with_model(await read_values(request), request.query_params.get("model"))
    for name in [*request.query_params, *values]:
        if name != "model":
            raise RequestError("no such option; this route takes only model", name[:100])
    if not isinstance(model := values.get("model"), str | None):
        raise RequestError("should be a model's name", "model")
    return named_model(request, model)


async def _finish_all(changes: list[Awaitable[None]]) -> None:
    """Wait for every model's change, so that one that fails does not stop the others, and raise the first error."""
    for result in await asyncio.gather(*changes, return_exceptions=True):
        if result is not None:
            raise result
