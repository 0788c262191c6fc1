"""LTX-2 in two stages: the video at half size, its latents upsampled, and a few steps to refine them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub as hub
import torch

from impasto.errors import ModelError, one_line
from impasto.models.devices import out_of_memory

_SUBFOLDER = "latent_upsampler"
_ONLY_FIRST_STAGE = ("timesteps", "latents", "audio_latents")
_NO_GUIDANCE = {
    "guidance_scale": 1.0,
    "stg_scale": 0.0,
    "modality_scale": 1.0,
}


def load_upsampler(path: str, dtype: torch.dtype, device: torch.device) -> Any:
    """From a folder or hub id that is the upsampler, or that has it in a subfolder."""
    model = diffusers.LTX2LatentUpsamplerModel
    try:
        folder = Path(path).expanduser()
        if not folder.is_dir():
            folder = Path(hub.snapshot_download(path, allow_patterns=[f"{_SUBFOLDER}/*", "config.json", "diffusion_*"]))
        folder = folder / _SUBFOLDER if (folder / _SUBFOLDER).is_dir() else folder
        if model.load_config(folder).get("_class_name") != model.__name__:
            raise ValueError("it is another kind of model")
        return model.from_pretrained(folder, dtype=dtype).to(device)
    except Exception as error:
        cure = "free some memory, or offload the model" if out_of_memory(error) else "check --upsampler-path"
        raise ModelError(f"cannot load the upsampler {path} ({one_line(error)}); {cure}") from error


def first_stage(arguments: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return arguments | {side: arguments.get(side, defaults[side]) // 2 for side in ("height", "width")}


def in_two_stages(
    view: Any,
    upsampler: Any,
    arguments: dict[str, Any],
    defaults: dict[str, Any],
    begin_second_stage: Callable[[], None],
) -> Any:
    """`height` and `width` are those of the result."""
    from diffusers.pipelines.ltx2.utils import STAGE_2_DISTILLED_SIGMA_VALUES as SIGMAS

    size = {side: arguments.get(side, defaults[side]) for side in ("height", "width")}
    first = view(**first_stage(arguments, defaults) | {"output_type": "latent"})
    upsample = diffusers.LTX2LatentUpsamplePipeline(vae=view.vae, latent_upsampler=upsampler)
    latents = upsample(latents=first.frames, output_type="latent").frames

    begin_second_stage()
    view.scheduler.register_to_config(use_dynamic_shifting=False, shift_terminal=None)
    view.scheduler.set_shift(1.0)  # the distilled sigmas are meant as they stand
    second = {key: value for key, value in arguments.items() if key not in _ONLY_FIRST_STAGE} | size
    second |= _NO_GUIDANCE | {f"audio_{key}": value for key, value in _NO_GUIDANCE.items()}
    second |= {"sigmas": SIGMAS, "num_inference_steps": len(SIGMAS), "noise_scale": SIGMAS[0]}
    return view(**second, latents=latents, audio_latents=first.audio)
