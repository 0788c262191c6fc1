"""The route /v1/graph/run, for graphs that declare no tasks."""

import functools

import msgspec
from fastapi import APIRouter, Request, Response

from impasto.server.http.openapi import request_docs, response_docs
from impasto.server.http.streams import EventStream, unless_disconnected
from impasto.server.openai.graph_bodies import GraphRun
from impasto.server.openai.job_specs import read_body, run_graph_job
from impasto.server.protocol import Data, GraphResult, JobEvent, JobSpec, JsonChunk

router = APIRouter(prefix="/v1/graph")


@router.post("/run", responses=response_docs("text/event-stream"), openapi_extra=request_docs(GraphRun))
async def run_graph(request: Request) -> Response:
    """Give the graph any JSON, and get its result as output."""
    model, body, key = await read_body(request, GraphRun, "graph")
    work = functools.partial(run_graph_job, request, model, functools.partial(_job_spec, body), key)
    if body.stream:
        return await EventStream(work, _chunk, _completed).opened(request)
    result = await unless_disconnected(request, work())
    return Response(msgspec.json.encode({"output": msgspec.Raw(result.json)}), media_type="application/json")


async def _job_spec(body: GraphRun) -> JobSpec:
    return JobSpec("graph", {"input": body.input, "timeout": body.timeout}, stream=body.stream)


def _chunk(event: JobEvent) -> Data:
    assert isinstance(event, JsonChunk)
    return {"type": "graph.chunk", "stage": event.stage, "data": msgspec.json.decode(event.json)}


def _completed(result: GraphResult) -> list[Data]:
    return [{"type": "graph.completed", "output": msgspec.json.decode(result.json)}]
