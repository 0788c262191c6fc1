"""Requests that schemathesis makes from the servers' own descriptions. None may be the server's fault.

These servers allow no media domain or webhook host, so they call no URL that a request names.
"""

import hypothesis
import hypothesis.strategies as st
import pytest
import requests
import schemathesis

import tiny
from graph_server import GraphServer, asking, recording, write_graph
from helpers import QUICK
from serving import Server, data_url, refusal

pytestmark = pytest.mark.long

AUDIO = recording(seconds=0.1)
# A body that is random throughout fails the first check, so its fields are also tried in one that works.
WORKING = {
    "/v1/images/generations": QUICK,
    "/v1/images/edits": QUICK | {"image": data_url(tiny.GRADIENT)},
    "/v1/images/jobs": QUICK,
    "/v1/chat/completions": {"messages": asking("hello"), "modalities": ["text", "audio"]},
    "/v1/audio/speech": {"input": "hello"},
    "/v1/audio/transcriptions": {"file": AUDIO},
    "/v1/audio/voices": {"name": "a", "consent": "given", "audio_sample": AUDIO},
    "/v1/graph/run": {"input": 1},
}


def image_server(folder):
    return Server(folder, "demo", "--max-steps", 4, "--max-pixels", 96 * 96, "--max-outputs", 2)


def plain_graph(folder):
    graph = {"stages": [{"name": "echo", "factory": "echo_graph.echo", "terminal": True}]}
    return Server(folder, "--graph", write_graph(folder, graph), device=None)


def check(reply):
    if b'"timed_out"' not in reply.content:  # the request's own time-out, which may be of a nanosecond
        assert reply.status_code < 500 and b'"server_error"' not in reply.content, reply.text[:1000]
    if reply.status_code >= 400 and "json" in reply.headers.get("content-type", ""):
        refusal(reply, reply.status_code)


def send(server, path, body):
    if files := {name: value for name, value in body.items() if isinstance(value, bytes)}:
        return server.http.post(path, files=files, data={k: str(v) for k, v in body.items() if k not in files})
    return server.http.post(path, json=body)


def fuzz(server, session, operation):
    working = WORKING.get(operation.path) if operation.method.upper() == "POST" else None
    if working:
        assert send(server, operation.path, working).status_code == 200

    @hypothesis.settings(max_examples=hypothesis.settings().max_examples // (10 if working else 25))
    @hypothesis.given(st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode]))
    def run(case):
        case.call(base_url=server.url, session=session, hooks={"response": lambda reply, **_: check(reply)})
        if working and isinstance(case.body, dict) and case.media_type == "application/json":
            for name, value in case.body.items():
                check(send(server, operation.path, working | {name: value}))

    run()


@pytest.mark.parametrize("make", [image_server, GraphServer, plain_graph])
def test_no_request_gets_a_5xx(make, tmp_path):
    with make(tmp_path) as server, requests.Session() as session:
        session.trust_env = False
        description = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
        for operation in description.get_all_operations():
            fuzz(server, session, operation.ok())
        assert server.health() == "ok" and "Traceback" not in server.log
