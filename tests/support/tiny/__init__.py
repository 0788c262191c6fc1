"""Tiny seeded pipelines with random weights, and a call that works for each. Nothing is downloaded."""

import diffusers as D
import torch
from PIL import Image

from .audio import stable_audio
from .images import (
    ddpm,
    ernie_image,
    flux,
    flux2,
    flux2_klein,
    glm_image,
    krea2,
    longcat,
    longcat_edit,
    qwen_image,
    qwen_image21,
    qwen_image_edit,
    sd3,
    sdxl,
    stable_diffusion,
    z_image,
)
from .modular import anima, assemble, flux3, load_modular, minimax_h3
from .sizes import DEPTH, HEADS, WIDTH
from .two_stage import build_upsampler, stock_two_stage
from .videos import hunyuan_video15, ltx2, wan21, wan22, wan22_i2v, wan22_ti2v

__all__ = [
    "ALL_CALLS",
    "CALLS",
    "DEPTH",
    "GRADIENT",
    "HEADS",
    "MODULAR_CALLS",
    "UNETS",
    "WIDTH",
    "build",
    "build_upsampler",
    "load_modular",
    "stock_two_stage",
]

GRADIENT = Image.linear_gradient("L").resize((64, 64)).convert("RGB")
BASE = dict(prompt="a red fox", num_inference_steps=4)
IMAGE = dict(BASE, height=64, width=64)
SHORT = dict(IMAGE, max_sequence_length=32)
WAN = dict(SHORT, num_frames=5)
# The default guidance block, 28, does not exist in a four-block transformer and would be ignored.
LTX = dict(SHORT, num_frames=9, spatio_temporal_guidance_blocks=[2])
AUDIO = dict(BASE, audio_end_in_s=1.0)
QWEN = dict(IMAGE, negative_prompt=" ", true_cfg_scale=4.0)
# With transformers 5.27 the pipeline fails to tokenize an input image, so the call brings the autoregressive
# stage's results: one token per 16 pixels. Only quoted text then reaches the transformer from the prompt.
GLM_EDIT = dict(
    IMAGE,
    prompt='a sign that says "fox"',
    image=[GRADIENT],  # it refuses an image that is not in a list
    prior_token_ids=torch.arange(16)[None],
    prior_token_image_ids=[torch.arange(16, 32)],
    source_image_grid_thw=[torch.tensor([[1, 4, 4]])],
)
# An input image is resized to output_resolution.
QWEN21 = dict(IMAGE, output_resolution=64)
# The system message alone is longer than 128 of these one-byte tokens.
KREA = dict(IMAGE, max_sequence_length=192)
FLUX3 = dict(SHORT, max_new_tokens=8)  # of the caption that its prompt upsampler writes
H3 = dict(BASE, height=32, width=32, num_frames=124)  # it makes no less than five seconds

FAMILIES = {
    "flux": (flux, SHORT),
    "flux2": (flux2, dict(IMAGE, max_sequence_length=256)),  # a long system message precedes the prompt
    "flux2klein": (flux2_klein, SHORT),
    "sd3": (sd3, SHORT),
    "wan21": (wan21, WAN),
    "wan22": (wan22, WAN),
    "wan22-i2v": (wan22_i2v, dict(WAN, image=GRADIENT)),
    "wan22-ti2v": (wan22_ti2v, WAN),
    "wan22-ti2v-i2v": (lambda: wan22_ti2v(D.WanImageToVideoPipeline), dict(WAN, image=GRADIENT)),
    "ltx2": (ltx2, LTX),
    "ltx23": (lambda: ltx2(v23=True), LTX),
    "ltx2-i2v": (lambda: ltx2(D.LTX2ImageToVideoPipeline), dict(LTX, image=GRADIENT)),
    "ltx23-i2v": (lambda: ltx2(D.LTX2ImageToVideoPipeline, v23=True), dict(LTX, image=GRADIENT)),
    "stableaudio": (stable_audio, AUDIO),
    "stableaudio-sde": (lambda: stable_audio(D.CosineDPMSolverMultistepScheduler), AUDIO),
    "longcat": (longcat, dict(IMAGE, enable_prompt_rewrite=False)),
    "longcat-edit": (longcat_edit, dict(BASE, image=GRADIENT)),
    "qwenimage": (qwen_image, QWEN),
    "qwenimage-edit": (qwen_image_edit, dict(QWEN, image=GRADIENT, height=256, width=256)),
    "qwenimage21": (qwen_image21, QWEN21),
    "qwenimage21-edit": (qwen_image21, dict(QWEN21, image=GRADIENT, negative_prompt=" ", true_cfg_scale=4.0)),
    "zimage": (z_image, SHORT),
    "krea2": (krea2, KREA),
    "hunyuanvideo15": (hunyuan_video15, dict(IMAGE, num_frames=5)),
    "hunyuanvideo15-i2v": (lambda: hunyuan_video15(from_image=True), dict(BASE, num_frames=5, image=GRADIENT)),
    "glm": (glm_image, IMAGE),
    "glm-edit": (glm_image, GLM_EDIT),
    "ernie": (ernie_image, IMAGE),
    "sd": (stable_diffusion, IMAGE),
    "sd-pag": (lambda: stable_diffusion(D.StableDiffusionPAGPipeline), IMAGE),
    "sdxl": (sdxl, IMAGE),
    "ddpm": (ddpm, dict(num_inference_steps=4)),
    "ddpm-variance": (lambda: ddpm(learned_variance=True), dict(num_inference_steps=4)),
}
CALLS = {name: kwargs for name, (_, kwargs) in FAMILIES.items()}

MODULAR_FAMILIES = {
    "qwenimage-modular": (lambda: assemble(D.QwenImageModularPipeline, qwen_image().components), IMAGE),
    "wan21-modular": (lambda: assemble(D.WanModularPipeline, wan21().components), WAN),
    "ltx2-modular": (lambda: assemble(D.LTX2ModularPipeline, ltx2().components), dict(SHORT, num_frames=9)),
    "anima": (anima, SHORT),
    "flux3": (flux3, FLUX3),
    "flux3-distilled": (lambda: flux3(distilled=True), FLUX3),
    "minimax-h3": (minimax_h3, H3),
}
MODULAR_CALLS = {name: kwargs for name, (_, kwargs) in MODULAR_FAMILIES.items()}
ALL_CALLS = CALLS | MODULAR_CALLS
UNETS = ("sd", "sd-pag", "sdxl", "ddpm", "ddpm-variance")


def build(family, folder):
    torch.manual_seed(0)
    make, _ = (FAMILIES | MODULAR_FAMILIES)[family]
    make().save_pretrained(str(folder))  # a modular pipeline refuses a Path


def call_of(family, steps):
    """Return a family's call with this many steps. MiniMax-H3 counts the last sigma as one."""
    return ALL_CALLS[family] | {"num_inference_steps": steps + (family == "minimax-h3")}
