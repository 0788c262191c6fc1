"""A family's rules for requests, checked before anything runs."""

from typing import Any

from impasto.errors import RequestError
from impasto.models.families import Family


def check_rules(family: Family, values: dict[str, Any], extras: dict[str, Any], stages: int) -> None:
    """With two `stages`, the first runs at half the size."""
    for side in ("height", "width"):
        _on_grid(side, values.get(side), family.size_step * stages, 0)
    _on_grid("num_frames", values.get("num_frames"), family.frame_step, 1)
    if values.get("num_inference_steps", family.min_steps) < family.min_steps:
        raise RequestError(f"this model needs {family.min_steps} steps or more", "num_inference_steps")
    for name in ("prompt_embeds", "prompt_attention_mask") if family.batches_embeddings else ():
        shapes = [tuple(getattr(extras[key], "shape", ())) for key in (name, f"negative_{name}") if key in extras]
        if len(set(shapes)) > 1:
            raise RequestError(
                f"has shape {shapes[1]}, and {name} has {shapes[0]}; make them agree", f"negative_{name}"
            )


def timesteps_as_sigmas(arguments: dict[str, Any], is_shifted: bool, top: int) -> None:
    """Respell `timesteps` in place. `top` is the scheduler's number of training timesteps."""
    if "sigmas" in arguments or is_shifted:
        raise RequestError("cannot be given with sigmas or flow_shift; drop one", "timesteps")
    timesteps = list(arguments.pop("timesteps"))
    if timesteps != sorted(set(timesteps), reverse=True) or not 0 < timesteps[-1] <= timesteps[0] <= top:
        raise RequestError(f"must fall from at most {top} to above 0", "timesteps")
    arguments["sigmas"] = [timestep / top for timestep in timesteps]


def _on_grid(field: str, value: int | None, step: int, offset: int) -> None:
    if value is not None and (extra := (value - offset) % step):
        nearest = " or ".join(str(n) for n in (value - extra, value - extra + step) if n)
        rule = f"a multiple of {step}" + (f", plus {offset}" if offset else "")
        raise RequestError(f"must be {rule}, not {value}; try {nearest}", field)
