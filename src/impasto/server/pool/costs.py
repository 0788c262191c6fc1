"""How much work an order is, beside others for the same model. It is only a guess, made without the model."""

import math

from impasto.server.protocol import Data, JobSpec

# For what neither the order nor the model's card states.
_USUAL = {"width": 1024, "height": 1024, "num_inference_steps": 30, "num_frames": 49, "fps": 16, "audio_length": 10}


def cost_of(order: JobSpec, card: Data) -> int:
    """Pixels or samples, times real steps. Every order for a graph of other things costs 1."""
    if order.task not in ("image", "video", "audio"):
        return 1
    values = order.values
    plan = _plan_of(values, card)
    known = (values, values.get("diffusers_kwargs") or {}, {"num_inference_steps": plan.get("steps")})
    sources = (*known, card.get("fields", {}), _USUAL)

    def amount(name: str) -> float:
        found = (source.get(name) for source in sources)
        return next((min(n, 1e6) for n in found if isinstance(n, int | float) and n > 0), 1)  # it is not checked yet

    size = 1000 * amount("audio_length") if order.task == "audio" else amount("width") * amount("height")
    if order.task == "video":
        size *= amount("seconds") * amount("fps") if "seconds" in values else amount("num_frames")
    cut = amount("speedup") if "speedup" in values else (plan.get("score") or {}).get("cut", 1)
    return math.ceil(size * amount("num_outputs_per_prompt") * amount("num_inference_steps") / max(1, cut))


def _plan_of(values: Data, card: Data) -> Data:
    quality = values.get("quality")
    default = card.get("default_plan") if quality == "auto" else None
    return next((plan for plan in card.get("plans", ()) if plan["name"] == quality), default or {})
