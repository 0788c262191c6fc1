"""Adds the block cache to a plan, inside the steps that the plan computes."""

from impasto.accelerators.forecast.forecast import spread
from impasto.accelerators.forecast.plan import Plan


def with_block_cache(plan: Plan, share: float, order: int = 1) -> Plan:
    """Return an unscored copy of a plan, in which about `share` of the computed steps run only their first block.

    Those steps extrapolate the other blocks' residual by a Taylor series of this `order`; 0 reuses it as it is. The
    first step always runs in full. The plan's `steps` must be those that it runs, also if it sets a step count.
    """
    if not 0 <= share <= 1:
        raise ValueError(f"share must be from 0 to 1, not {share}")
    computed = plan.computed if plan.skips_steps else list(range(plan.steps))
    count = max(1, len(computed) - round(share * len(computed)))
    full = {computed[place] for place in spread(count, len(computed))}
    settings = {
        "Fn_compute_blocks": 1,
        "enable_taylorseer": order > 0,
        "taylorseer_order": max(1, order),
        "steps_computation_policy": "static",
        # A 1 at a step that the forecast skips would force the next computed one.
        "steps_computation_mask": [int(step in full) for step in range(plan.steps)],
    }
    is_used = count < len(computed)
    changes = {"cache_config": settings if is_used else None, "cache_within_steps": is_used}
    return plan.model_copy(update=changes | {"computed": computed, "score": None})
