"""The load options that a plan needs, such as int8. An engine that is running cannot change them."""

import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

from impasto.accelerators.forecast.plan import Plan, load_plans, preferred
from impasto.errors import RequestError
from impasto.options import ModelOptions
from impasto.request import Request

_log = logging.getLogger(__name__)
T = TypeVar("T")


def open_for_plan(open_with: Callable[[Mapping[str, object]], T], given: Mapping[str, object], request: Request) -> T:
    """Open a model with the load options of the plan that `request` will run, unless a given one contradicts them.

    If they are refused, as those from another device may be, it is opened for the plan's fallback.
    """
    if request.cache_plan is None:
        return open_with(given)
    plan = preferred(load_plans(request.cache_plan), request.speedup, request.num_inference_steps)
    missing = missing_options(plan, given)
    if not missing or any(given.get(name) is not None for name in missing):
        return open_with(given)
    try:
        opened = open_with({**given, **missing})
    except RequestError as error:
        refusal = str(error).partition("; ")[0]  # the remedy is for one who gave the option
        cause = f"its load options are refused here ({refusal})"
        if plan.fallback is None and error.field in missing:
            raise RequestError(f"{cause}, and it has no fallback; tune again here", "cache_plan") from error
        if plan.fallback is None:
            raise
        opened = open_with(given)  # this raises again if the plan was not at fault
        _log.warning("cache_plan: %s, so loading for its fallback", cause)
    else:
        _log.warning("cache_plan: loading with %s, as it needs; that applies to every request", describe(missing))
    return opened


def runnable(plan: Plan, options: ModelOptions) -> tuple[Plan, list[str]]:
    """Return the plan if the model has its load options, or else its fallback with a warning."""
    if not (missing := missing_options(plan, options.given())):
        return plan, []
    cause = f"it needs a model that is loaded with {describe(missing)}"
    if plan.fallback is None:
        raise RequestError(f"{cause}; give that when loading, or give the plan when loading", "cache_plan")
    return plan.fallback, [f"cache_plan: {cause}, so its fallback for the same goal ran"]


def missing_options(plan: Plan, given: Mapping[str, object]) -> dict[str, object]:
    """Return the plan's load options that differ from those given. A tiny decoder may have moved, so any will do."""
    return {
        name: value
        for name, value in plan.load_options.items()
        if given.get(name) != value and not (name == "tiny_decoder" and given.get(name))
    }


def describe(options: Mapping[str, object]) -> str:
    """Return load options as words for a message, with a list shortened to its length."""
    return ", ".join(
        f"the plan's {len(value)} {name}" if isinstance(value, list) else f"{name} {value}"
        for name, value in options.items()
    )
