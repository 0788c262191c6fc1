"""Pipelines whose denoiser and VAE have a real model's sizes and random weights, made on the device.

The text encoders have one thin layer, and give embeddings of the real length and width.
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

import diffusers
import torch
import transformers

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from tiny import parts, text

PROMPT = "a lighthouse in a storm"


@dataclass(frozen=True)
class Recipe:
    """A model to benchmark: its diffusers classes, its denoiser's config and its call."""

    pipeline: str
    denoiser: str
    config: dict
    call: dict
    tiny: bool = False

    def denoiser_on(self, device, dtype):
        """Build the denoiser, with the same random weights in every process."""
        torch.manual_seed(0)
        torch.set_default_dtype(dtype)
        with torch.device(device):
            model = getattr(diffusers, self.denoiser)(**self.config)
        torch.set_default_dtype(torch.float32)
        for name, weight in model.named_parameters():  # as diffusers loads them
            if set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
                weight.data = weight.data.float()
        return model.eval().requires_grad_(False)

    def sharing_weights(self, model):
        """Return another module that shares the weights of `model`, for a contender to patch."""
        other = self.denoiser_on("meta", torch.float32)
        other.load_state_dict(model.state_dict(), assign=True)
        for mine, theirs in zip(other.modules(), model.modules(), strict=True):
            mine._buffers.update(theirs._buffers)
        return other

    def save_all_but_weights(self, folder):
        torch.manual_seed(0)
        denoiser = self.denoiser_on("meta", torch.float32)
        rest = self._flux_parts() if self.pipeline == "FluxPipeline" else self._wan_parts()
        denoiser.save_pretrained = lambda path, **_: denoiser.save_config(path)
        getattr(diffusers, self.pipeline)(transformer=denoiser, **rest).save_pretrained(folder)

    def _flux_parts(self):
        vae = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[32] * 4 if self.tiny else [128, 256, 512, 512],
            layers_per_block=2,
            latent_channels=16,
            scaling_factor=0.3611,
            shift_factor=0.1159,
            use_quant_conv=False,
            use_post_quant_conv=False,
        )
        return dict(
            vae=vae,
            scheduler=parts.flow(shift=3.0, use_dynamic_shifting=True),
            text_encoder=text.clip(transformers.CLIPTextModel, 768),
            text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**_T5)),
            tokenizer=text.tokenizer(),
            tokenizer_2=text.tokenizer(512),
        )

    def _wan_parts(self):
        flow = dict(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
        return dict(
            vae=diffusers.AutoencoderKLWan(base_dim=4 if self.tiny else 96),
            scheduler=diffusers.UniPCMultistepScheduler(**flow),
            text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5)),
            tokenizer=text.tokenizer(512),
        )


_T5 = dict(vocab_size=text.VOCAB, d_model=4096, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
_FLUX = Recipe(
    "FluxPipeline",
    "FluxTransformer2DModel",
    dict(guidance_embeds=True),
    dict(height=1024, width=1024, max_sequence_length=512, num_inference_steps=28),
)
_WAN = Recipe(
    "WanPipeline",
    "WanTransformer3DModel",
    dict(num_attention_heads=12, ffn_dim=8960, num_layers=30),
    dict(height=480, width=832, num_frames=81, max_sequence_length=512, num_inference_steps=10, output_type="latent"),
)
_SMALL = dict(height=64, width=64, max_sequence_length=16, num_inference_steps=6)

RECIPES = {
    "flux": _FLUX,
    "wan": _WAN,
    "wide": replace(
        _FLUX,
        config=_FLUX.config | dict(num_attention_heads=8, num_layers=2, num_single_layers=4),
        call=dict(height=384, width=384, max_sequence_length=64, num_inference_steps=6, output_type="latent"),
    ),
    "tiny-flux": replace(
        _FLUX,
        config=_FLUX.config | dict(num_attention_heads=2, num_layers=1, num_single_layers=2),
        call=_SMALL,
        tiny=True,
    ),
    "tiny-wan": replace(
        _WAN,
        config=dict(num_attention_heads=2, ffn_dim=64, num_layers=3),
        call=_WAN.call | _SMALL | dict(num_frames=5),
        tiny=True,
    ),
}
