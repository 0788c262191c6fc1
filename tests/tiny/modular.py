"""Checkpoints that have a modular_model_index.json and no model_index.json."""

import diffusers as D
import torch
import transformers as T

from .parts import causal_vae, flow
from .sizes import DEPTH, HEADS, WIDTH
from .text import VOCAB, qwen3, tokenizer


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
