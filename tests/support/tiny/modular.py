"""Checkpoints that have a modular_model_index.json and no model_index.json."""

import diffusers as D
import torch
import transformers as T

from .parts import attentive, causal_vae, flow, image_vae, without_zeros
from .sizes import DEPTH, HEADS, WIDTH
from .text import (
    CHAT,
    QWEN_MARKS,
    UPSAMPLER_CHAT,
    VOCAB,
    marked_tokenizer,
    prompt_upsampler,
    qwen3,
    qwen3_vl,
    qwen3_vl_processor,
    tokenizer,
)


def assemble(pipeline, components):
    pipe = pipeline()
    wanted = pipe.pretrained_component_names
    pipe.update_components(**{name: part for name, part in components.items() if name in wanted})
    return pipe


def anima():
    """A family that diffusers has only as a modular pipeline."""
    dit = D.CosmosTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_layers=DEPTH,
        mlp_ratio=1.0,
        text_embed_dim=WIDTH,
        adaln_lora_dim=8,
        max_size=(4, 64, 64),
        extra_pos_embed_type=None,
        **HEADS,
    )
    conditioner = D.AnimaTextConditioner(
        source_dim=WIDTH,
        target_dim=WIDTH,
        model_dim=WIDTH,
        num_layers=1,
        num_attention_heads=2,
        target_vocab_size=VOCAB,
        min_sequence_length=32,
    )
    components = dict(
        transformer=dit,
        text_conditioner=conditioner,
        scheduler=flow(),
        vae=causal_vae(D.AutoencoderKLQwenImage),
        text_encoder=qwen3(model=T.Qwen3Model),
        tokenizer=tokenizer(),
        t5_tokenizer=tokenizer(),
    )
    return assemble(D.AnimaModularPipeline, components)


def flux3(distilled=False):
    dit = D.Flux3Transformer2DModel(
        in_channels=16,
        cond_in_channels=16,
        num_layers=DEPTH,
        num_single_layers=DEPTH,
        joint_attention_dim=8 * WIDTH,
        timestep_channels=16,
        axes_dims_rope=(4, 4, 4, 4),
        flow_map=distilled,
        **HEADS,
    )
    components = dict(
        transformer=without_zeros(dit),
        vae=image_vae(D.AutoencoderKLFlux2),
        text_encoder=qwen3_vl(32),  # the pipeline reads every fourth layer up to 32
        tokenizer=qwen3_vl_processor(CHAT + "."),  # so that an empty prompt still has a token
        prompt_upsampler=prompt_upsampler(),
        prompt_upsampler_processor=qwen3_vl_processor(UPSAMPLER_CHAT),
    )
    return assemble(D.Flux3DistilledModularPipeline if distilled else D.Flux3ModularPipeline, components)


def minimax_h3_dit():
    dit = D.MiniMaxH3Transformer3DModel(
        hidden_size=WIDTH,
        num_layers=DEPTH,
        num_refiner_layers=1,
        ffn_dim=32,
        in_channels=4,
        audio_in_channels=4,
        text_dim=WIDTH,
        freq_dim=16,
        time_embed_hidden_dim=WIDTH,
        time_embed_dim=16,
        rope_freq_dim=2,
        **HEADS,
    )
    return attentive(dit)


def minimax_h3():
    """Video with audio. `transformer_ref` runs in place of `transformer` when a call has references."""
    statistics = dict(latent_channels=4, latents_mean=[0.0] * 4, latents_std=[1.0] * 4)
    vae = D.AutoencoderKLMiniMaxH3(
        block_out_channels=(4,) * 6,
        layers_per_block=1,
        norm_num_groups=2,
        decoder_num_layers=1,
        decoder_num_attention_heads=2,
        decoder_attention_head_dim=16,
        decoder_ffn_mult=1,
        **statistics,
    )
    # The pipeline counts on 40 latents a second: here 200 samples each, at 8 kHz.
    audio_vae = D.AutoencoderKLMiniMaxH3Audio(
        encoder_dim=2,
        encoder_rates=(4, 5, 10),
        latent_dim=16,
        num_attention_heads=2,
        decoder_dim=16,
        decoder_rates=(10, 5, 4),
        decoder_kernel_sizes=(20, 9, 8),
        resblock_kernel_sizes=(3,),
        resblock_dilation_sizes=((1,),),
        sampling_rate=8000,
        **statistics,
    )
    components = dict(
        transformer=minimax_h3_dit(),
        transformer_ref=minimax_h3_dit(),
        vae=without_zeros(vae),
        audio_vae=audio_vae,
        scheduler=D.MiniMaxH3Scheduler(),
        audio_scheduler=D.MiniMaxH3Scheduler(shift=3.0),
        text_encoder=qwen3_vl(51),  # the pipeline reads layer 50, which must not be the last
        tokenizer=marked_tokenizer(QWEN_MARKS),
        processor=qwen3_vl_processor(),
    )
    pipe = assemble(D.MiniMaxH3ModularPipeline, components)
    pipe.update_components(canvas_short_edge=32, canvas_max_pixels=64 * 32, reference_image_short_edge=32)
    return pipe


def load_modular(folder):
    """The stock modular pipeline of a folder, with its weights."""
    pipe = D.ModularPipeline.from_pretrained(str(folder))
    pipe.load_components(dtype=torch.float32)
    # load_components only logs a failure.
    failed = [name for name in pipe.null_component_names if pipe.get_component_spec(name).pretrained_model_name_or_path]
    assert not failed, failed
    silence(pipe._blocks)  # `blocks` is a copy, and the pipeline's own setter misses nested loops
    return pipe


def silence(block):
    if hasattr(block, "set_progress_bar_config"):
        block.set_progress_bar_config(disable=True)
    for child in getattr(block, "sub_blocks", {}).values():
        silence(child)
