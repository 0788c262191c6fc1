"""LTX-2's latent upsampler, and two-stage generation with stock classes."""

from pathlib import Path

import diffusers as D
import torch
from diffusers.pipelines.ltx2.utils import STAGE_2_DISTILLED_SIGMA_VALUES

# Each scale is named because the audio ones have defaults of their own, which keep the extra passes running.
UNGUIDED = dict(
    guidance_scale=1.0,
    audio_guidance_scale=1.0,
    stg_scale=0.0,
    audio_stg_scale=0.0,
    modality_scale=1.0,
    audio_modality_scale=1.0,
)


def build_upsampler(folder):
    torch.manual_seed(0)
    # Its norms have 32 groups, which sets the least width.
    upsampler = D.LTX2LatentUpsamplerModel(in_channels=4, mid_channels=32, num_blocks_per_stage=1)
    upsampler.save_pretrained(Path(folder) / "latent_upsampler")


def stock_two_stage(model_folder, upsampler_folder, seed, *, height, width, transformers=(None, None), **call):
    """Height and width are the output's, in multiples of 64. Steps and guidance in `call` are the first stage's.

    `transformers` has one for each stage, in place of the model's.
    """
    pipe = D.DiffusionPipeline.from_pretrained(model_folder, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    upsampler = D.LTX2LatentUpsamplerModel.from_pretrained(upsampler_folder, subfolder="latent_upsampler")
    upsample = D.LTX2LatentUpsamplePipeline(vae=pipe.vae, latent_upsampler=upsampler)
    call["generator"] = torch.Generator().manual_seed(seed)  # the second stage continues its stream
    first, second = (each or pipe.transformer for each in transformers)

    pipe.transformer = first
    draft = pipe(height=height // 2, width=width // 2, output_type="latent", **call)
    latents = upsample(latents=draft.frames, output_type="latent").frames

    pipe.transformer = second
    # The distilled sigmas must be used as they are.
    pipe.scheduler = D.FlowMatchEulerDiscreteScheduler.from_config(
        pipe.scheduler.config, use_dynamic_shifting=False, shift_terminal=None
    )
    refine = dict(
        latents=latents,
        audio_latents=draft.audio,
        sigmas=STAGE_2_DISTILLED_SIGMA_VALUES,
        num_inference_steps=len(STAGE_2_DISTILLED_SIGMA_VALUES),
        noise_scale=STAGE_2_DISTILLED_SIGMA_VALUES[0],
    )
    return pipe(height=height, width=width, output_type="pil", **call | UNGUIDED | refine)
