"""The first and last stages of a conversation graph, which hold no model.

`intake` checks a request and works out which stages it needs. `reply` passes text on to the client, as a stage cannot
stream to the client and to another stage at once, and joins the parts of the result.
"""

from collections.abc import Callable, Generator, Iterator
from typing import Any

from impasto.graph.api import Context, stage

# For a stage that must not wait for a slower one: text runs ahead of speech, and of other requests' recordings.
RUNS_AHEAD = {"credits": 1024}
# A stage that follows a stream is mostly waiting, and a free thread costs little.
FOLLOWERS = 64


def intake_stage(factory: str, arguments: dict[str, Any], targets: list[str], process: str) -> dict[str, Any]:
    """Its output is {"request", "route": the `targets` that get it, "awaited": the stages that make the result}."""
    return {
        "name": "intake",
        "factory": factory,
        "factory_args": arguments,
        "process": process,
        "next": [*targets, "reply"],
        "route_fn": f"{__name__}.route",
        "project_payload": {"reply": f"{__name__}.awaited_alone"},
        "relay": RUNS_AHEAD,
    }


def reply_stage(sources: list[str], process: str) -> dict[str, Any]:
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


def reply() -> Callable[..., Any]:
    @stage(concurrency=FOLLOWERS)
    def forward(_: None, chunks: Iterator[dict[str, Any]], context: Context) -> Generator[Any, None, Any]:
        yield from (chunk for chunk in chunks if "text" in chunk)
        return context.payload()

    return forward


def route(request_id: str, output: dict[str, Any]) -> list[str]:
    return [*output["route"], "reply"]


def awaited_alone(output: dict[str, Any]) -> Any:
    return output["awaited"]


def awaited(request_id: str, source: str, payload: Any) -> list[str] | None:
    return payload if source == "intake" else None


def merge(parts: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {key: value for part in parts.values() for key, value in part.items()}
