"""Pipelines that take a video or a sound, a call for each, and files to give them."""

import wave

import av
import diffusers as D
import numpy as np
import torch
import transformers as T
from diffusers.pipelines.stable_audio_3.modeling_stable_audio_3 import StableAudio3DurationEmbedder
from PIL import Image

from .audio import stable_audio
from .parts import flow
from .sizes import DEPTH, HEADS, WIDTH
from .text import llm, t5, tokenizer
from .videos import ltx2, wan_dit, wan_parts

_WAN = dict(in_channels=4, out_channels=4, text_dim=WIDTH, freq_dim=16, ffn_dim=32, rope_max_seq_len=64, **HEADS)


def wan_video_to_video():
    return D.WanVideoToVideoPipeline(transformer=wan_dit(), **wan_parts())


def wan_vace():
    # Control channels: 4 of the kept video, 4 of the masked video, and the mask's 8 x 8 pixels for each latent.
    dit = D.WanVACETransformer3DModel(num_layers=DEPTH, vace_layers=[0, 2], vace_in_channels=72, **_WAN)
    return D.WanVACEPipeline(transformer=dit, **wan_parts())


def any_flow():
    """It takes a video only as a tensor."""
    parts = wan_parts() | dict(scheduler=D.FlowMapEulerDiscreteScheduler(shift=5.0))
    return D.AnyFlowPipeline(transformer=D.AnyFlowTransformer3DModel(num_layers=DEPTH, **_WAN), **parts)


def ltx_condition():
    dit = D.LTXVideoTransformer3DModel(
        in_channels=4, out_channels=4, cross_attention_dim=WIDTH, caption_channels=WIDTH, num_layers=DEPTH, **HEADS
    )
    vae = D.AutoencoderKLLTXVideo(
        latent_channels=4,
        block_out_channels=(8,) * 4,
        decoder_block_out_channels=(8,) * 4,
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
    )
    return D.LTXConditionPipeline(transformer=dit, vae=vae, scheduler=flow(), text_encoder=t5(), tokenizer=tokenizer())


def stable_audio_3():
    widths = dict(embed_dim=WIDTH, cond_token_dim=WIDTH, global_cond_dim=WIDTH)
    dit = D.StableAudio3DiTModel(io_channels=4, local_add_cond_dim=5, depth=DEPTH, num_heads=1, **widths)
    vae = D.AutoencoderSAME(
        patch_size=64,
        encoder_channels=8,
        encoder_c_mults=[1],
        encoder_strides=[4],
        encoder_transformer_depths=[1],
        latent_dim=4,
        dim_heads=8,
        sampling_rate=8000,
    )
    gemma = llm(head_dim=16)
    return D.StableAudio3Pipeline(
        transformer=dit,
        vae=vae,
        scheduler=flow(num_train_timesteps=1),
        text_encoder=T.T5GemmaEncoderModel(T.T5GemmaConfig(encoder=gemma, decoder=gemma, is_encoder_decoder=False)),
        tokenizer=tokenizer(),
        duration_embedder=StableAudio3DurationEmbedder(output_dim=WIDTH),
    )


_TEXT = dict(prompt="a red fox", num_inference_steps=2)
_VIDEO = dict(_TEXT, height=32, width=32, max_sequence_length=32)

# Each call lacks only its media.
CONDITIONED = {
    "wan-v2v": (wan_video_to_video, dict(_VIDEO, strength=0.5, num_inference_steps=4)),
    "wan-vace": (wan_vace, _VIDEO),
    "anyflow": (any_flow, dict(_VIDEO, num_frames=9)),
    "ltx-condition": (ltx_condition, dict(_VIDEO, num_frames=17)),
    "ltx2-condition": (
        lambda: ltx2(D.LTX2ConditionPipeline),
        dict(_VIDEO, height=64, width=64, num_frames=17, spatio_temporal_guidance_blocks=[2]),
    ),
    "stableaudio": (stable_audio, dict(_TEXT, audio_end_in_s=1.0)),
    "stableaudio3": (stable_audio_3, _TEXT),
}
CALLS = {name: call for name, (_, call) in CONDITIONED.items()}


def build(name, folder):
    torch.manual_seed(0)
    CONDITIONED[name][0]().save_pretrained(folder)
    return folder


def frames(count, size=(32, 32), seed=0):
    """Return frames of noise, so that no two are alike."""
    pixels = np.random.default_rng(seed).integers(256, size=(count, size[1], size[0], 3), dtype=np.uint8)
    return [Image.fromarray(frame) for frame in pixels]


def save_video(file, images, fps=16):
    """Write frames without loss, and return the file, which should end in .mov."""
    with av.open(str(file), "w") as container:
        stream = container.add_stream("png", fps, width=images[0].width, height=images[0].height, pix_fmt="rgb24")
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image.convert("RGB"))))
        container.mux(stream.encode(None))
    return file


def save_sound(file, seconds=0.5, rate=8000, channels=2):
    """Write a WAV file with a tone in each channel, and return its samples as channels x samples."""
    times = np.arange(round(seconds * rate)) / rate
    samples = np.stack([np.sin(2 * np.pi * 220 * (n + 1) * times) * 2**14 for n in range(channels)]).astype("<i2")
    with wave.open(str(file), "wb") as sound:
        sound.setparams((channels, 2, rate, 0, "NONE", ""))
        sound.writeframes(samples.T.tobytes())
    return samples.astype(np.float32) / 2**15
