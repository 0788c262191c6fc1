"""Video families."""

import diffusers as D
import transformers as T
from diffusers.pipelines.ltx2 import LTX2Vocoder

from .parts import attentive, causal_vae, flow
from .sizes import DEPTH, HEADS, WIDTH
from .text import MROPE, VISION, llm, t5, tokenizer


def wan_dit(in_channels=4):
    return D.WanTransformer3DModel(
        in_channels=in_channels,
        out_channels=4,
        text_dim=WIDTH,
        freq_dim=16,
        ffn_dim=32,
        num_layers=DEPTH,
        rope_max_seq_len=64,
        **HEADS,
    )


def wan_parts():
    scheduler = D.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    return dict(
        scheduler=scheduler,
        vae=causal_vae(D.AutoencoderKLWan),
        tokenizer=tokenizer(),
        text_encoder=t5(T.UMT5Config, T.UMT5EncoderModel),
    )


def wan21():
    return D.WanPipeline(transformer=wan_dit(), **wan_parts())


def wan22():
    return D.WanPipeline(transformer=wan_dit(), transformer_2=wan_dit(), boundary_ratio=0.875, **wan_parts())


def wan22_i2v():
    # Input channels: 4 noise, 4 mask, 4 image latents.
    return D.WanImageToVideoPipeline(
        transformer=wan_dit(12), transformer_2=wan_dit(12), boundary_ratio=0.9, **wan_parts()
    )


def wan22_ti2v(pipeline=D.WanPipeline):
    return pipeline(transformer=wan_dit(), expand_timesteps=True, **wan_parts())


def ltx2(pipeline=D.LTX2Pipeline, v23=False):
    """v23 turns on the LTX-2.3 transformer options; the vocoder stays the 2.0 one."""
    dit = D.LTX2VideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        cross_attention_dim=WIDTH,
        audio_in_channels=4,
        audio_out_channels=4,
        audio_num_attention_heads=2,
        audio_attention_head_dim=16,
        audio_cross_attention_dim=WIDTH,
        num_layers=DEPTH,
        caption_channels=WIDTH,
        rope_type="split",
        gated_attn=v23,
        audio_gated_attn=v23,
        cross_attn_mod=v23,
        audio_cross_attn_mod=v23,
        perturbed_attn=v23,
        use_prompt_embeddings=not v23,
        **HEADS,
    )
    per_stream = dict(num_attention_heads=2, attention_head_dim=16, num_layers=1, num_learnable_registers=4)
    connectors = D.LTX2TextConnectors(
        caption_channels=WIDTH,
        text_proj_in_factor=3,
        rope_type="split",
        per_modality_projections=v23,
        video_hidden_dim=WIDTH,
        audio_hidden_dim=WIDTH,
        **{f"{stream}_connector_{k}": v for stream in ("video", "audio") for k, v in per_stream.items()},
    )
    vae = D.AutoencoderKLLTX2Video(
        latent_channels=4,
        block_out_channels=(8, 16, 32, 64),
        decoder_block_out_channels=(16, 32, 64),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 4,
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
    )
    audio_vae = D.AutoencoderKLLTX2Audio(
        base_channels=4, ch_mult=(1, 1, 1), num_res_blocks=1, latent_channels=2, mel_bins=8
    )
    vocoder = LTX2Vocoder(in_channels=16, hidden_channels=32, resnet_kernel_sizes=[3], resnet_dilations=[[1]])
    gemma = T.Gemma3ForConditionalGeneration(
        T.Gemma3Config(text_config=llm(head_dim=16), vision_config=VISION, mm_tokens_per_image=4)
    )
    return pipeline(
        scheduler=flow(),
        vae=vae,
        audio_vae=audio_vae,
        text_encoder=gemma,
        tokenizer=tokenizer(),
        connectors=connectors,
        transformer=dit,
        vocoder=vocoder,
    )


def hunyuan_video15(from_image=False):
    dit = D.HunyuanVideo15Transformer3DModel(
        in_channels=9,  # 4 noise, 4 image latents, 1 mask
        out_channels=4,
        num_layers=DEPTH,
        num_refiner_layers=1,
        mlp_ratio=1.0,
        text_embed_dim=WIDTH,
        text_embed_2_dim=WIDTH,
        image_embed_dim=VISION["hidden_size"],
        rope_axes_dim=(4, 6, 6),
        num_attention_heads=1,  # the pipeline pads every call to 2,000 tokens, so attention is most of its time
        attention_head_dim=16,
        target_size=64,
        task_type="i2v" if from_image else "t2v",
    )
    vae = D.AutoencoderKLHunyuanVideo15(latent_channels=4, block_out_channels=(8,) * 5, layers_per_block=1)
    parts = dict(
        transformer=attentive(dit),
        vae=vae,
        scheduler=flow(shift=5.0),
        guider=D.ClassifierFreeGuidance(guidance_scale=6.0),
        text_encoder=T.Qwen2_5_VLTextModel(T.Qwen2_5_VLTextConfig(**llm(3, rope_parameters=dict(MROPE)))),
        tokenizer=tokenizer(2048),
        text_encoder_2=t5(),
        tokenizer_2=tokenizer(256),
    )
    if not from_image:
        return D.HunyuanVideo15Pipeline(**parts)
    return D.HunyuanVideo15ImageToVideoPipeline(
        image_encoder=T.SiglipVisionModel(T.SiglipVisionConfig(**VISION)),
        feature_extractor=T.SiglipImageProcessor(size=dict(height=16, width=16)),
        **parts,
    )
