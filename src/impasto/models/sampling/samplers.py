"""ComfyUI's sampler names, as diffusers' scheduler classes and their settings."""

import re
from typing import Any

_DPM = "DPMSolverMultistepScheduler"

# The first class that fits the model is used, with those of the settings that it has.
SAMPLERS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "euler": (
        ("EulerDiscreteScheduler", "FlowMatchEulerDiscreteScheduler", "EDMEulerScheduler", "MiniMaxH3Scheduler"),
        {"stochastic_sampling": False},
    ),
    "euler_ancestral": (("EulerAncestralDiscreteScheduler",), {}),
    "heun": (("HeunDiscreteScheduler", "FlowMatchHeunDiscreteScheduler"), {}),
    "dpm_2": (("KDPM2DiscreteScheduler",), {}),
    "dpm_2_ancestral": (("KDPM2AncestralDiscreteScheduler",), {}),
    "lms": (("LMSDiscreteScheduler",), {}),
    "dpmpp_sde": (("DPMSolverSDEScheduler",), {}),
    "dpmpp_2m": ((_DPM, f"EDM{_DPM}"), {"algorithm_type": "dpmsolver++", "solver_order": 2, "solver_type": "midpoint"}),
    "dpmpp_2m_sde": (
        (_DPM, f"EDM{_DPM}"),
        {"algorithm_type": "sde-dpmsolver++", "solver_order": 2, "solver_type": "midpoint"},
    ),
    "dpmpp_2m_sde_heun": (
        (_DPM, f"EDM{_DPM}"),
        {"algorithm_type": "sde-dpmsolver++", "solver_order": 2, "solver_type": "heun"},
    ),
    "dpmpp_3m_sde": ((_DPM,), {"algorithm_type": "sde-dpmsolver++", "solver_order": 3, "solver_type": "midpoint"}),
    "ddim": (("DDIMScheduler",), {}),
    "ddpm": (("DDPMScheduler",), {}),
    "deis": (("DEISMultistepScheduler",), {}),
    # For a flow model, this sampler is an Euler step to the clean latent, and fresh noise.
    "lcm": (("LCMScheduler", "FlowMatchEulerDiscreteScheduler", "MiniMaxH3Scheduler"), {"stochastic_sampling": True}),
    "sa_solver": (("SASolverScheduler",), {}),
    # ComfyUI's uni_pc is the bh1 variant, which in diffusers gives NaN at a last sigma of 0.
    "uni_pc": (("UniPCMultistepScheduler",), {"solver_type": "bh2"}),
    "uni_pc_bh2": (("UniPCMultistepScheduler",), {"solver_type": "bh2"}),
}
# What ComfyUI calls schedulers, as a suffix of the sampler's name.
SPACINGS = {"karras": "use_karras_sigmas", "exponential": "use_exponential_sigmas", "beta": "use_beta_sigmas"}


def split_name(name: str) -> tuple[str, str | None]:
    """The sampler and the spacing. In ComfyUI, `_gpu` only says where the noise is drawn."""
    match = re.fullmatch(rf"(.*?)(?:_gpu)?(?:_({'|'.join(SPACINGS)}))?", name, re.DOTALL)
    assert match
    return match[1], match[2]
