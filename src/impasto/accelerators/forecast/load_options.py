"""The load options that a plan needs, such as int8. An engine that is running cannot change them."""

import logging
from collections.abc import Mapping

from impasto.accelerators.forecast.plan import Plan, for_speedup, load_plans
from impasto.errors import RequestError
from impasto.options import ModelOptions
from impasto.request import Request

_log = logging.getLogger(__name__)


def with_planned_options(given: Mapping[str, object], request: Request) -> dict[str, object]:
    """Add the load options of the plan that `request` will run, unless one that was given contradicts them."""
    if request.cache_plan is None:
        return dict(given)
    plans, steps = for_speedup(load_plans(request.cache_plan), request.speedup), request.num_inference_steps
    plan = next((each for each in plans if each.fitted_for.num_inference_steps == steps), plans[0])
    missing = missing_options(plan, given)
    if not missing or any(given.get(name) is not None for name in missing):
        return dict(given)
    _log.warning("cache_plan: loading with %s, as it needs; that applies to every request", describe(missing))
    return {**given, **missing}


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
