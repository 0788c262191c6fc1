"""Tiny pipelines that check their parts' exact types, or whose outputs are no ordinary images."""

import diffusers as D
import torch

from .images import flux, stable_diffusion
from .sizes import HEADS, WIDTH
from .videos import ltx2


def bria():
    parts = flux()
    dit = D.BriaTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, joint_attention_dim=WIDTH, axes_dims_rope=[4, 6, 6], **HEADS
    )
    return D.BriaPipeline(dit, parts.scheduler, parts.vae, parts.text_encoder_2, parts.tokenizer_2)


def marigold(pipeline, targets=1, **config):
    parts = stable_diffusion()
    unet = D.UNet2DConditionModel.from_config(parts.unet.config, in_channels=4 + 4 * targets, out_channels=4 * targets)
    defaults = dict(default_denoising_steps=2, default_processing_resolution=32)
    return pipeline(unet, parts.vae, parts.scheduler, parts.text_encoder, parts.tokenizer, **defaults, **config)


def ltx2_hdr():
    parts = ltx2().components
    names = ("scheduler", "vae", "audio_vae", "text_encoder", "tokenizer", "connectors", "transformer", "vocoder")
    return D.LTX2HDRPipeline(**{name: parts[name] for name in names})


TARGETS = {"target_names": ["albedo", "shading"], "albedo": {}, "shading": {}}
BUILDERS = {
    "bria": bria,
    "depth": lambda: marigold(D.MarigoldDepthPipeline, prediction_type="depth"),
    "normals": lambda: marigold(D.MarigoldNormalsPipeline, prediction_type="normals"),
    "intrinsics": lambda: marigold(
        D.MarigoldIntrinsicsPipeline, 2, prediction_type="intrinsics", target_properties=TARGETS
    ),
    "ltx2-hdr": ltx2_hdr,
}


def build(name, folder):
    torch.manual_seed(0)
    BUILDERS[name]().save_pretrained(folder)
    return folder
