"""The first and last stages of a conversation graph, which hold no model. Saved graphs name these functions.

`intake` validates a request and picks the stages that it needs. `reply` merges their outputs, and forwards text to the
client, as a stage cannot stream to the client and to another stage at once.
"""

from collections.abc import Callable, Generator, Iterator
from typing import Any, TypedDict

from impasto.graph.api import Context, stage

# Enough credits that a stage never waits for a slower one: text runs ahead of speech synthesis and transcription.
RUN_AHEAD_RELAY = {"credits": 1024}
# A stage that consumes a stream mostly waits, and an idle thread costs little.
STREAM_CONCURRENCY = 64

Data = dict[str, Any]  # a payload, chunk or result, whose keys docs/reference/voice.md lists


class Routed(TypedDict):
    """The output of an `intake` stage."""

    request: object  # the client's payload
    route: list[str]  # the stages that get it
    awaited: list[str]  # the stages whose outputs make up the result


def intake_stage(factory: str, arguments: dict[str, object], targets: list[str], process: str) -> dict[str, object]:
    """Return the config of an `intake` stage, whose `factory` makes a function that returns `Routed`."""
    return {
        "name": "intake",
        "factory": factory,
        "factory_args": arguments,
        "process": process,
        "next": [*targets, "reply"],
        "route_fn": f"{__name__}.route",
        "project_payload": {"reply": f"{__name__}.awaited_alone"},
        "relay": RUN_AHEAD_RELAY,
    }


def reply_stage(sources: list[str], process: str) -> dict[str, object]:
    """Return the config of a `reply` stage, which merges the outputs of those `sources` that a request runs."""
    return {
        "name": "reply",
        "factory": f"{__name__}.reply",
        "process": process,
        "terminal": True,
        "wait_for": ["intake", *sources],
        "wait_for_fn": f"{__name__}.awaited",
        "merge_fn": f"{__name__}.merge",
        "can_accept_stream_before_payload": True,
    }


def reply() -> Callable[..., object]:
    @stage(concurrency=STREAM_CONCURRENCY)
    def forward(_: None, chunks: Iterator[Data], context: Context) -> Generator[Data, None, object]:
        yield from (chunk for chunk in chunks if "text" in chunk)
        return context.payload()

    return forward


def route(request_id: str, output: Routed) -> list[str]:
    return [*output["route"], "reply"]


def awaited_alone(output: Routed) -> list[str]:
    """The projection from `intake` to `reply`, which needs only the names and not the request's media."""
    return output["awaited"]


def awaited(request_id: str, source: str, payload: list[str] | Data) -> list[str] | None:
    """The `wait_for_fn` of `reply`: wait for the stages that `intake` listed."""
    return list(payload) if source == "intake" else None


def merge(parts: dict[str, Data]) -> Data:
    return {key: value for part in parts.values() for key, value in part.items()}
