"""Image families."""

import diffusers as D
import torch
import transformers as T

from .parts import attentive, causal_vae, flow, flux_vae, image_vae, without_zeros
from .sizes import DEPTH, HEADS, WIDTH
from .text import (
    GLM_CODES,
    QWEN_MARKS,
    clip,
    glm_prior,
    glm_processor,
    marked_tokenizer,
    mistral3,
    qwen3,
    qwen3_vl,
    qwen3_vl_processor,
    qwen_processor,
    qwen_vl,
    t5,
    tokenizer,
)


def flux():
    dit = D.FluxTransformer2DModel(
        in_channels=16,
        num_layers=DEPTH,
        num_single_layers=DEPTH,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
        **HEADS,
    )
    return D.FluxPipeline(
        scheduler=flow(),
        vae=flux_vae(),
        transformer=dit,
        text_encoder=clip(T.CLIPTextModel, WIDTH),
        tokenizer=tokenizer(),
        text_encoder_2=t5(),
        tokenizer_2=tokenizer(),
    )


def flux2_parts(guidance):
    dit = D.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=DEPTH,
        num_single_layers=DEPTH,
        joint_attention_dim=3 * WIDTH,
        timestep_guidance_channels=16,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=guidance,
        **HEADS,
    )
    return dict(scheduler=flow(), vae=image_vae(D.AutoencoderKLFlux2), transformer=dit, tokenizer=tokenizer())


def flux2():
    # The pipeline reads text encoder layers 10, 20 and 30 by default.
    return D.Flux2Pipeline(text_encoder=mistral3(T.Mistral3ForConditionalGeneration, 30), **flux2_parts(True))


def flux2_klein():
    # The pipeline reads text encoder layers 9, 18 and 27 by default.
    return D.Flux2KleinPipeline(text_encoder=qwen3(27), **flux2_parts(False))


def sd3():
    dit = D.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=DEPTH,
        joint_attention_dim=WIDTH,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        pos_embed_max_size=32,
        **HEADS,
    )
    return D.StableDiffusion3Pipeline(
        scheduler=flow(),
        vae=flux_vae(),
        transformer=dit,
        text_encoder=clip(T.CLIPTextModelWithProjection, WIDTH // 2),
        tokenizer=tokenizer(),
        text_encoder_2=clip(T.CLIPTextModelWithProjection, WIDTH // 2),
        tokenizer_2=tokenizer(),
        text_encoder_3=t5(),
        tokenizer_3=tokenizer(),
    )


def longcat_dit():
    # The pipelines hard-code 16 latent channels.
    return D.LongCatImageTransformer2DModel(
        in_channels=64,
        num_layers=DEPTH,
        num_single_layers=DEPTH,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=[4, 6, 6],
        **HEADS,
    )


def longcat():
    # text_processor only serves prompt rewriting, so a tokenizer stands in for it.
    return D.LongCatImagePipeline(
        transformer=longcat_dit(),
        scheduler=flow(),
        vae=flux_vae(latent_channels=16),
        text_encoder=qwen_vl(),
        tokenizer=tokenizer(512),
        text_processor=tokenizer(),
    )


def longcat_edit():
    # Input and output are always one megapixel: a narrow VAE that shrinks 64 times leaves 64 tokens of each.
    return D.LongCatImageEditPipeline(
        transformer=longcat_dit(),
        scheduler=flow(),
        vae=flux_vae(channels=(2, 2, 4, 4, 8, 8, 8), latent_channels=16),
        text_encoder=qwen_vl(QWEN_MARKS),
        tokenizer=marked_tokenizer(QWEN_MARKS),
        text_processor=qwen_processor(),
    )


def qwen_dit():
    return D.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=DEPTH, joint_attention_dim=WIDTH, axes_dims_rope=(4, 6, 6), **HEADS
    )


def qwen_image():
    return D.QwenImagePipeline(
        transformer=qwen_dit(),
        scheduler=flow(),
        vae=causal_vae(D.AutoencoderKLQwenImage),
        text_encoder=qwen_vl(),
        tokenizer=tokenizer(1024),
    )


def qwen_image_edit():
    # The input is always resized to one megapixel: a shallow VAE that shrinks 32 times leaves 256 tokens of it.
    vae = causal_vae(D.AutoencoderKLQwenImage, dim_mult=[1] * 6, num_res_blocks=0, temperal_downsample=[False] * 5)
    for name, weight in vae.named_parameters():  # over this many levels, random biases would drown the image
        if name.endswith("bias"):
            torch.nn.init.zeros_(weight)
    return D.QwenImageEditPipeline(
        transformer=qwen_dit(),
        scheduler=flow(),
        vae=vae,
        text_encoder=qwen_vl(QWEN_MARKS),
        tokenizer=marked_tokenizer(QWEN_MARKS),
        processor=qwen_processor(),
    )


def qwen_image21(**settings):
    dit = D.QwenImage21Transformer2DModel(
        in_channels=4, out_channels=4, num_layers=DEPTH, context_in_dim=WIDTH, axes_dims_rope=(4, 6, 6), **HEADS
    )
    return D.QwenImage21Pipeline(
        transformer=attentive(dit),
        scheduler=flow(),
        vae=causal_vae(D.AutoencoderKLQwenImage21, decoder_base_dim=4, dim_mult=[1] * 5),
        text_encoder=qwen3_vl(),
        processor=qwen3_vl_processor(),
        **settings,
    )


def z_image(pipeline=D.ZImagePipeline):
    dit = D.ZImageTransformer2DModel(
        in_channels=4,
        dim=WIDTH,
        n_layers=DEPTH,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=WIDTH,
        axes_dims=[4, 6, 6],
    )
    for token in (dit.x_pad_token, dit.cap_pad_token):  # the constructor may leave them uninitialised
        torch.nn.init.normal_(token, std=0.1)
    return pipeline(
        transformer=dit,
        scheduler=flow(shift=3.0),
        vae=flux_vae(),
        text_encoder=qwen3(model=T.Qwen3Model),
        tokenizer=tokenizer(),
    )


def krea2(**settings):
    dit = D.Krea2Transformer2DModel(
        in_channels=16,
        num_layers=DEPTH,
        num_key_value_heads=1,
        intermediate_size=32,
        timestep_embed_dim=16,
        text_hidden_dim=WIDTH,
        num_text_layers=2,
        text_num_attention_heads=2,
        text_num_key_value_heads=2,
        text_intermediate_size=32,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
        axes_dims_rope=(4, 6, 6),
        **HEADS,
    )
    return D.Krea2Pipeline(
        transformer=attentive(dit),
        scheduler=flow(use_dynamic_shifting=True),
        vae=causal_vae(D.AutoencoderKLQwenImage),
        text_encoder=qwen3_vl(model=T.Qwen3VLModel),
        tokenizer=tokenizer(1024),
        text_encoder_select_layers=(1, 2),
        **settings,
    )


def glm_image():
    dit = D.GlmImageTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_layers=DEPTH,
        text_embed_dim=WIDTH,
        time_embed_dim=16,
        condition_dim=8,
        prior_vq_quantizer_codebook_size=GLM_CODES,
        **HEADS,
    )
    return D.GlmImagePipeline(
        transformer=dit,
        scheduler=flow(),
        vae=image_vae(latents_mean=[0.0] * 4, latents_std=[1.0] * 4),
        text_encoder=t5(),
        tokenizer=tokenizer(),
        vision_language_encoder=glm_prior(),
        processor=glm_processor(),
    )


def ernie_image():
    dit = D.ErnieImageTransformer2DModel(
        hidden_size=WIDTH,
        num_attention_heads=2,
        num_layers=DEPTH,
        ffn_hidden_size=32,
        in_channels=16,
        out_channels=16,
        text_in_dim=WIDTH,
        rope_axes_dim=(4, 6, 6),
    )
    return D.ErnieImagePipeline(
        transformer=without_zeros(dit),
        vae=image_vae(D.AutoencoderKLFlux2),
        text_encoder=mistral3(T.Mistral3Model),
        tokenizer=tokenizer(),
        scheduler=flow(),
    )


def stable_diffusion(pipeline=D.StableDiffusionPipeline):
    unet = D.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=WIDTH,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    return pipeline(
        vae=image_vae(),
        text_encoder=clip(T.CLIPTextModel, WIDTH),
        tokenizer=tokenizer(),
        unet=unet,
        scheduler=D.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def sdxl(pipeline=D.StableDiffusionXLPipeline):
    unet = D.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=(2, 2),
        use_linear_projection=True,
        cross_attention_dim=2 * WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + WIDTH,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    betas = dict(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    return pipeline(
        vae=image_vae(),
        text_encoder=clip(T.CLIPTextModel, WIDTH),
        text_encoder_2=clip(T.CLIPTextModelWithProjection, WIDTH),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        unet=unet,
        scheduler=D.EulerDiscreteScheduler(steps_offset=1, timestep_spacing="leading", **betas),
        add_watermarker=False,
    )


def ddpm(learned_variance=False):
    unet = D.UNet2DModel(
        sample_size=16,
        out_channels=6 if learned_variance else 3,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=["DownBlock2D"] * 2,
        up_block_types=["UpBlock2D"] * 2,
    )
    variance = "learned_range" if learned_variance else "fixed_small"
    return D.DDPMPipeline(unet=unet, scheduler=D.DDPMScheduler(variance_type=variance))
