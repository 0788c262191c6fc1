"""LTX-2's two-stage generation: denoise at half size, upsample the latents, and refine them in a few steps."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub as hub
import torch

from impasto.errors import ModelError, one_line
from impasto.models.devices import DTYPES, out_of_memory
from impasto.models.model import Model, ModelTransform

_SUBFOLDER = "latent_upsampler"
_ONLY_FIRST_STAGE = ("timesteps", "latents", "audio_latents")
_NO_GUIDANCE = {"guidance_scale": 1.0, "stg_scale": 0.0, "modality_scale": 1.0}


class LoadUpsampler(ModelTransform):
    """Loads `upsampler_path`, a folder or hub id that is the latent upsampler or has it in a subfolder."""

    def apply(self, model: Model) -> None:
        if not (path := model.options.upsampler_path):
            return
        upsampler, patterns = diffusers.LTX2LatentUpsamplerModel, [f"{_SUBFOLDER}/*", "config.json", "diffusion_*"]
        try:
            folder = Path(path).expanduser()
            if not folder.is_dir():
                folder = Path(hub.snapshot_download(path, allow_patterns=patterns))
            folder = folder / _SUBFOLDER if (folder / _SUBFOLDER).is_dir() else folder
            if upsampler.load_config(folder).get("_class_name") != upsampler.__name__:
                raise ValueError("it is another kind of model")
            model.upsampler = upsampler.from_pretrained(folder, dtype=DTYPES[model.precision]).to(model.device)
        except Exception as error:
            remedy = "free some memory, or offload the model" if out_of_memory(error) else "check --upsampler-path"
            raise ModelError(f"cannot load the upsampler {path} ({one_line(error)}); {remedy}") from error


def first_stage(arguments: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return arguments | {side: arguments.get(side, defaults[side]) // 2 for side in ("height", "width")}


def in_two_stages(
    pipeline: diffusers.DiffusionPipeline,
    upsampler: torch.nn.Module | None,
    arguments: dict[str, Any],
    defaults: dict[str, Any],
    begin_second_stage: Callable[[], None],
) -> object:
    """Run both stages, and return the pipeline's output. `height` and `width` in `arguments` are the final size."""
    from diffusers.pipelines.ltx2.utils import STAGE_2_DISTILLED_SIGMA_VALUES as SIGMAS

    size = {side: arguments.get(side, defaults[side]) for side in ("height", "width")}
    first = pipeline(**first_stage(arguments, defaults) | {"output_type": "latent"})
    upsample = diffusers.LTX2LatentUpsamplePipeline(vae=pipeline.vae, latent_upsampler=upsampler)
    latents = upsample(latents=first.frames, output_type="latent").frames

    begin_second_stage()
    pipeline.scheduler.register_to_config(use_dynamic_shifting=False, shift_terminal=None)
    pipeline.scheduler.set_shift(1.0)  # the distilled sigmas must not be shifted
    second = {key: value for key, value in arguments.items() if key not in _ONLY_FIRST_STAGE} | size
    second |= _NO_GUIDANCE | {f"audio_{key}": value for key, value in _NO_GUIDANCE.items()}
    second |= {"sigmas": SIGMAS, "num_inference_steps": len(SIGMAS), "noise_scale": SIGMAS[0]}
    return pipeline(**second, latents=latents, audio_latents=first.audio)
