"""The operator's routes: health, metrics, sleep and wake-up."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from impasto.errors import RequestError
from impasto.server.errors import cannot_sleep
from impasto.server.http.context import context
from impasto.server.http.forms import read_values
from impasto.server.http.openapi import response_docs
from impasto.server.protocol import Data

router = APIRouter()


@router.api_route("/health", methods=["HEAD"], include_in_schema=False)
@router.get("/health")
async def health(request: Request) -> JSONResponse:
    """200 while a warm worker lives and jobs can be stored, and otherwise 503. It needs no key."""
    pool = context(request).pool
    body: Data = {"status": "storage_failed" if await context(request).storage.check() else pool.health()}
    if down := [stage for replica in pool.replicas.values() for stage in replica.stages_down]:
        body["stages_down"] = list(dict.fromkeys(down))
    if stuck := pool.stuck:
        body["stuck"] = [f"{replica.name} {replica.watchdog.symptom}" for replica in stuck]
    if pool.specs.pooled:
        body["replicas"] = pool.replica_counts
    return JSONResponse(body, 200 if body["status"] in ("ok", "asleep") else 503)


@router.get("/metrics", response_class=Response, responses=response_docs("text/plain"))
async def metrics(request: Request) -> Response:
    """Figures for Prometheus."""
    return Response(await context(request).metrics.render(), media_type=CONTENT_TYPE_LATEST)


@router.post("/sleep")
async def sleep(request: Request) -> JSONResponse:
    """Let accepted jobs finish, then move the weights off the device."""
    await _refuse_options(request)
    if "stages" in context(request).description:  # refuse now, as `pool.sleep` would reject other requests meanwhile
        raise cannot_sleep()
    await context(request).pool.sleep()
    return await health(request)


@router.post("/wake_up")
async def wake_up(request: Request) -> JSONResponse:
    """Move the weights back, and run the jobs that have waited."""
    await _refuse_options(request)
    await context(request).pool.wake()
    return await health(request)


async def _refuse_options(request: Request) -> None:
    for name in [*request.query_params, *await read_values(request)]:
        raise RequestError("no such option; this route takes none", name[:100])
