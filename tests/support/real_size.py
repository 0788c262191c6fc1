"""Folders with the configuration files of published models, and no weights.

A value that is left out is the class's default, which for FLUX.1, Qwen-Image, Wan 14B and LTX-2 is the published one.
"""

import json

import diffusers as D
import transformers as T

_T5_XXL = dict(d_model=4096, d_kv=64, d_ff=10240, num_layers=24, num_heads=64, feed_forward_proj="gated-gelu")
_T5 = T.T5EncoderModel, dict(_T5_XXL, vocab_size=32128)
_UMT5 = T.UMT5EncoderModel, dict(_T5_XXL, vocab_size=256384)
_CLIP_L = T.CLIPTextModel, dict(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
_QWEN_VL_7B = (
    T.Qwen2_5_VLForConditionalGeneration,
    dict(
        text_config=dict(
            vocab_size=152064,
            hidden_size=3584,
            intermediate_size=18944,
            num_hidden_layers=28,
            num_attention_heads=28,
            num_key_value_heads=4,
        ),
        vision_config=dict(depth=32, hidden_size=1280, intermediate_size=3420, num_heads=16, out_hidden_size=3584),
        tie_word_embeddings=False,
    ),
)
_GEMMA_12B = (
    T.Gemma3ForConditionalGeneration,
    dict(
        text_config=dict(
            hidden_size=3840,
            intermediate_size=15360,
            num_hidden_layers=48,
            num_attention_heads=16,
            num_key_value_heads=8,
            head_dim=256,
        ),
        vision_config=dict(
            hidden_size=1152,
            intermediate_size=4304,
            num_hidden_layers=27,
            num_attention_heads=16,
            image_size=896,
            patch_size=14,
            vision_use_head=False,
        ),
    ),
)
_FLUX_VAE = dict(
    down_block_types=["DownEncoderBlock2D"] * 4,
    up_block_types=["UpDecoderBlock2D"] * 4,
    block_out_channels=[128, 256, 512, 512],
    layers_per_block=2,
    latent_channels=16,
    sample_size=1024,
    use_quant_conv=False,
    use_post_quant_conv=False,
)
_WAN22_VAE = dict(
    base_dim=160,
    decoder_base_dim=256,
    z_dim=48,
    is_residual=True,
    in_channels=12,
    out_channels=12,
    patch_size=2,
    scale_factor_spatial=16,
)
_WAN = dict(text_encoder=_UMT5, vae=(D.AutoencoderKLWan, {}))
_WAN_5B = dict(num_attention_heads=24, ffn_dim=14336, num_layers=30, in_channels=48, out_channels=48)

MODELS = {
    "FLUX.1-dev": dict(
        _class_name="FluxPipeline",
        text_encoder=_CLIP_L,
        text_encoder_2=_T5,
        transformer=(D.FluxTransformer2DModel, dict(guidance_embeds=True)),
        vae=(D.AutoencoderKL, _FLUX_VAE),
    ),
    "Qwen-Image": dict(
        _class_name="QwenImagePipeline",
        text_encoder=_QWEN_VL_7B,
        transformer=(D.QwenImageTransformer2DModel, {}),
        vae=(D.AutoencoderKLQwenImage, {}),
    ),
    "Wan2.1-1.3B": dict(
        _WAN,
        _class_name="WanPipeline",
        transformer=(D.WanTransformer3DModel, dict(num_attention_heads=12, ffn_dim=8960, num_layers=30)),
    ),
    "Wan2.2-5B": dict(
        _WAN,
        _class_name="WanPipeline",
        expand_timesteps=True,
        transformer=(D.WanTransformer3DModel, _WAN_5B),
        vae=(D.AutoencoderKLWan, _WAN22_VAE),
    ),
    "Wan2.2-A14B": dict(
        _WAN,
        _class_name="WanPipeline",
        boundary_ratio=0.875,
        transformer=(D.WanTransformer3DModel, {}),
        transformer_2=(D.WanTransformer3DModel, {}),
    ),
    "LTX-2": dict(
        _class_name="LTX2Pipeline",
        text_encoder=_GEMMA_12B,
        connectors=(D.LTX2TextConnectors, dict(rope_type="split")),
        transformer=(D.LTX2VideoTransformer3DModel, dict(rope_type="split")),
        vae=(D.AutoencoderKLLTX2Video, dict(spatial_compression_ratio=32, temporal_compression_ratio=8)),
        audio_vae=(D.AutoencoderKLLTX2Audio, {}),
        vocoder=(D.pipelines.ltx2.LTX2Vocoder, {}),
    ),
}


def write_configs(model, parent):
    folder, index = parent / model, {}
    for name, entry in MODELS[model].items():
        index[name] = entry
        if isinstance(entry, tuple):
            found, config = entry
            package = found.__module__.split(".")
            index[name] = [package[2] if package[1] == "pipelines" else package[0], found.__name__]
            (folder / name).mkdir(parents=True)
            (folder / name / "config.json").write_text(json.dumps(config | {"_class_name": found.__name__}))
    D.FlowMatchEulerDiscreteScheduler().save_pretrained(folder / "scheduler")
    index["scheduler"] = ["diffusers", "FlowMatchEulerDiscreteScheduler"]
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
