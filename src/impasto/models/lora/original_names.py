"""The layer names of original implementations and of ComfyUI, where they differ from diffusers' names.

Each row replaces a part of a name, at its start if the row begins with `^`. Several replacements mean a fused layer,
whose outputs are those of the layers listed, in that order. A model that has no table here still takes all that
diffusers' LoRA loader converts for it.
"""

import torch

Renames = dict[str, str | tuple[str, ...]]

_QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
_TEXT_QKV = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")


def _mlp(original: str, ours: str, layers: tuple[str, str] = ("in_layer", "out_layer")) -> Renames:
    return {f"{original}.{layers[0]}": f"{ours}.linear_1", f"{original}.{layers[1]}": f"{ours}.linear_2"}


def _ff(first: str, second: str, ours: str = "ff") -> Renames:
    return {first: f"{ours}.net.0.proj", second: f"{ours}.net.2"}


_QK_NORMS: Renames = {"q_norm": "norm_q", "k_norm": "norm_k"}
_TWO_STREAMS: Renames = {
    "^double_blocks": "transformer_blocks",
    "^single_blocks": "single_transformer_blocks",
    "^img_in": "x_embedder",
    "^txt_in": "context_embedder",
    "^final_layer.linear": "proj_out",
    "^final_layer.adaLN_modulation.1": "norm_out.linear",
    "img_attn.qkv": _QKV,
    "txt_attn.qkv": _TEXT_QKV,
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}
_FLUX: Renames = {
    **_TWO_STREAMS,
    **_mlp("^time_in", "time_text_embed.timestep_embedder"),
    **_mlp("^vector_in", "time_text_embed.text_embedder"),
    **_mlp("^guidance_in", "time_text_embed.guidance_embedder"),
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    "modulation.lin": "norm.linear",
    **_ff("img_mlp.0", "img_mlp.2"),
    **_ff("txt_mlp.0", "txt_mlp.2", "ff_context"),
    "linear1": (*_QKV, "proj_mlp"),
    "linear1_qkv": _QKV,
    "linear2": "proj_out",
}
_FLUX_2: Renames = {
    **_TWO_STREAMS,
    **_mlp("^time_in", "time_guidance_embed.timestep_embedder"),
    **_mlp("^guidance_in", "time_guidance_embed.guidance_embedder"),
    "lin": "linear",
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
    "linear1": "attn.to_qkv_mlp_proj",
    "linear2": "attn.to_out",
}
_FLUX_3: Renames = {
    **_mlp("^time_in", "timestep_embedder"),
    **_mlp("^ref_time_in", "target_timestep_embedder"),
    "^emb_in": "x_embedders",
    "^txt_in": "context_embedder",
    "^content_mode_blocks": "mode_blocks",
    "^single_blocks": "single_transformer_blocks",
    "^final_layer.image.linear": "proj_out",
    "^final_layer.image.adaLN_modulation.1": "norm_out.linear",
    "lin": "linear",
    **{f"{part}_proj": f"attn.to_{part}" for part in "qkv"},
    "qkv": _QKV,
    "attn_out": "attn.to_out.0",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
    "mlp_in": "ff.linear_in",
    "mlp_out": "ff.linear_out",
}
_HUNYUAN_VIDEO: Renames = {
    **_FLUX,  # ComfyUI renames these layers to FLUX's
    **_mlp("^time_in", "time_text_embed.timestep_embedder", ("mlp.0", "mlp.2")),
    **_mlp("^guidance_in", "time_text_embed.guidance_embedder", ("mlp.0", "mlp.2")),
    **_mlp("t_embedder", "time_text_embed.timestep_embedder", ("mlp.0", "mlp.2")),
    **_mlp("t_embedder", "time_text_embed.timestep_embedder"),
    **_mlp("c_embedder", "time_text_embed.text_embedder"),
    "c_embedder": "time_text_embed.text_embedder",
    "input_embedder": "proj_in",
    "individual_token_refiner.blocks": "token_refiner.refiner_blocks",
    "self_attn.qkv": _QKV,
    "self_attn.proj": "attn.to_out.0",
    "adaLN_modulation.1": "norm_out.linear",
    **_ff("mlp.fc1", "mlp.fc2"),
    **_ff("mlp.0", "mlp.2"),
    "img_mod.linear": "norm1.linear",
    "txt_mod.linear": "norm1_context.linear",
    "modulation.linear": "norm.linear",
    **_ff("img_mlp.fc1", "img_mlp.fc2"),
    **_ff("txt_mlp.fc1", "txt_mlp.fc2", "ff_context"),
    **{f"img_attn_{part}": f"attn.to_{part}" for part in "qkv"},
    **{f"txt_attn_{part}": f"attn.add_{part}_proj" for part in "qkv"},
    **{f"img_attn_{part}_norm": f"attn.norm_{part}" for part in "qk"},
    **{f"txt_attn_{part}_norm": f"attn.norm_added_{part}" for part in "qk"},
    **{f"{part}_norm": f"attn.norm_{part}" for part in "qk"},
}
_HUNYUAN_VIDEO_15: Renames = {
    **_HUNYUAN_VIDEO,
    **_mlp("^time_in", "time_embed.timestep_embedder", ("mlp.0", "mlp.2")),
    **_mlp("^time_in", "time_embed.timestep_embedder"),
    **{f"^byt5_in.fc{number}": f"context_embedder_2.linear_{number}" for number in "123"},
    "^byt5_in.layernorm": "context_embedder_2.norm",
    **_mlp("^vision_in", "image_embedder", ("proj.1", "proj.3")),
    "^vision_in.proj.0": "image_embedder.norm_in",
    "^vision_in.proj.4": "image_embedder.norm_out",
    "^cond_type_embedding": "cond_type_embed",
}
_SD3: Renames = {
    "^joint_blocks": "transformer_blocks",
    "^x_embedder": "pos_embed",
    **_mlp("^t_embedder", "time_text_embed.timestep_embedder", ("mlp.0", "mlp.2")),
    **_mlp("^y_embedder", "time_text_embed.text_embedder", ("mlp.0", "mlp.2")),
    "^final_layer.linear": "proj_out",
    "^final_layer.adaLN_modulation.1": "norm_out.linear",
    "x_block.attn.qkv": _QKV,
    "x_block.attn.proj": "attn.to_out.0",
    "x_block.attn2.qkv": ("attn2.to_q", "attn2.to_k", "attn2.to_v"),
    "x_block.attn2.proj": "attn2.to_out.0",
    **{f"x_block.{name}.ln_{part}": f"{name}.norm_{part}" for name in ("attn", "attn2") for part in "qk"},
    "x_block.adaLN_modulation.1": "norm1.linear",
    **_ff("x_block.mlp.fc1", "x_block.mlp.fc2"),
    "context_block.attn.qkv": _TEXT_QKV,
    "context_block.attn.proj": "attn.to_add_out",
    **{f"context_block.attn.ln_{part}": f"attn.norm_added_{part}" for part in "qk"},
    "context_block.adaLN_modulation.1": "norm1_context.linear",
    **_ff("context_block.mlp.fc1", "context_block.mlp.fc2", "ff_context"),
}
_WAN: Renames = {
    **_mlp("^time_embedding", "condition_embedder.time_embedder", ("0", "2")),
    **_mlp("^text_embedding", "condition_embedder.text_embedder", ("0", "2")),
    "^time_projection.1": "condition_embedder.time_proj",
    "^img_emb.proj.0": "condition_embedder.image_embedder.norm1",
    **_ff("^img_emb.proj.1", "^img_emb.proj.3", "condition_embedder.image_embedder.ff"),
    "^img_emb.proj.4": "condition_embedder.image_embedder.norm2",
    "^img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed",
    "^head.head": "proj_out",
    "^head.modulation": "scale_shift_table",
    "modulation": "scale_shift_table",
    "self_attn": "attn1",
    "cross_attn": "attn2",
    **{part: f"to_{part}" for part in "qkv"},
    "o": "to_out.0",
    "norm_q": "norm_q",  # so that the row for q leaves it alone
    "norm_k": "norm_k",
    "k_img": "add_k_proj",
    "v_img": "add_v_proj",
    "norm_k_img": "norm_added_k",
    "norm3": "norm2",
    **_ff("ffn.0", "ffn.2", "ffn"),
    "before_proj": "proj_in",
    "after_proj": "proj_out",
}
_LTX: Renames = {
    "patchify_proj": "proj_in",
    "^adaln_single": "time_embed",
    "^audio_adaln_single": "audio_time_embed",
    "prompt_adaln_single": "prompt_adaln",
    "^av_ca_video_scale_shift_adaln_single": "av_cross_attn_video_scale_shift",
    "^av_ca_audio_scale_shift_adaln_single": "av_cross_attn_audio_scale_shift",
    "^av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
    "^av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
    "scale_shift_table_a2v_ca_video": "video_a2v_cross_attn_scale_shift_table",
    "scale_shift_table_a2v_ca_audio": "audio_a2v_cross_attn_scale_shift_table",
    **_QK_NORMS,
}
_LTX_CONNECTORS: Renames = {
    "aggregate_embed": "text_proj_in",
    "embeddings_connector": "connector",
    "transformer_1d_blocks": "transformer_blocks",
    **_QK_NORMS,
}
_Z_IMAGE: Renames = {
    "^x_embedder": "all_x_embedder.2-1",
    "^final_layer": "all_final_layer.2-1",
    "attention.qkv": ("attention.to_q", "attention.to_k", "attention.to_v"),
    "attention.out": "attention.to_out.0",
    **_QK_NORMS,
}
_KREA_2: Renames = {
    "^first": "img_in",
    **_mlp("^tmlp", "time_embed", ("0", "2")),
    "^tproj.1": "time_mod_proj",
    **_mlp("^txtmlp", "txt_in", ("1", "3")),
    "^txtmlp.0": "txt_in.norm",
    "^txtfusion": "text_fusion",
    "^blocks": "transformer_blocks",
    "^last": "final_layer",
    "^last.modulation.lin": "final_layer.scale_shift_table",
    **{f"attn.w{part}": f"attn.to_{part}" for part in "qkv"},
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    "qknorm.qnorm": "norm_q",
    "qknorm.knorm": "norm_k",
    "mlp": "ff",
    "prenorm": "norm1",
    "postnorm": "norm2",
    "mod.lin": "scale_shift_table",
}
_MINIMAX_H3: Renames = {
    "^blocks": "transformer_blocks",
    "^token_refiner.blocks": "token_refiner.refiner_blocks",
    **_mlp("^time_embedder", "time_embedder", ("proj_in", "proj_out")),
    "^video_patch_proj": "proj_in",
    "^audio_patch_proj": "audio_proj_in",
    "^condition_proj": "context_embedder",
    "^final_layer.norm": "norm_out.norm",
    "^final_layer.adaln_proj.linear": "norm_out.linear",
    "^final_layer.video_out": "proj_out",
    "^final_layer.audio_out": "audio_proj_out",
    **_QK_NORMS,
    "attn.qkv_proj": _QKV,
    "out_proj": "to_out.0",
    **_ff("mlp.fc1", "mlp.fc2"),
}
_COSMOS: Renames = {
    "^blocks": "transformer_blocks",
    "^x_embedder.proj.1": "patch_embed.proj",
    "^t_embedder.1": "time_embed.t_embedder",
    "^t_embedding_norm": "time_embed.norm",
    "^final_layer.linear": "proj_out",
    **_mlp("^final_layer.adaln_modulation", "norm_out", ("1", "2")),
    **_mlp("adaln_modulation_self_attn", "norm1", ("1", "2")),
    **_mlp("adaln_modulation_cross_attn", "norm2", ("1", "2")),
    **_mlp("adaln_modulation_mlp", "norm3", ("1", "2")),
    "self_attn": "attn1",
    "cross_attn": "attn2",
    **{f"{part}_proj": f"to_{part}" for part in "qkv"},
    "output_proj": "to_out.0",
    **_QK_NORMS,
    **_ff("mlp.layer1", "mlp.layer2"),
}
_UNET: Renames = {
    **_mlp("^time_embed", "time_embedding", ("0", "2")),
    **_mlp("^label_emb.0", "add_embedding", ("0", "2")),
    "^input_blocks.0.0": "conv_in",
    "^middle_block.0": "mid_block.resnets.0",
    "^middle_block.1": "mid_block.attentions.0",
    "^middle_block.2": "mid_block.resnets.1",
    "^out.0": "conv_norm_out",
    "^out.2": "conv_out",
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "emb_layers.1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
    # Diffusers' own names, from before it used PEFT.
    **{f"processor.to_{part}": f"to_{part}" for part in "qkv"},
    "processor.to_out": "to_out.0",
    "processor.to_out.0": "to_out.0",
}
_CLIP: Renames = {**{f"to_{part}": f"{part}_proj" for part in "qkv"}, "to_out": "out_proj"}  # also from before PEFT

# Keyed by prefixes of the component's class name. The first match wins.
_TABLES: dict[tuple[str, ...], Renames] = {
    ("FluxTransformer", "ChromaTransformer"): _FLUX,
    ("LongCatImageTransformer",): _FLUX | _mlp("^time_in", "time_embed.timestep_embedder"),
    ("Flux2Transformer",): _FLUX_2,
    ("Flux3Transformer",): _FLUX_3,
    ("HunyuanVideo15Transformer",): _HUNYUAN_VIDEO_15,
    ("HunyuanVideoTransformer", "HunyuanVideoFramepack"): _HUNYUAN_VIDEO,
    ("SD3Transformer",): _SD3,
    ("Wan", "SkyReelsV2", "ChronoEdit", "Helios"): _WAN,
    ("LTXVideoTransformer", "LTX2VideoTransformer"): _LTX,
    ("LTX2TextConnectors",): _LTX_CONNECTORS,
    ("ZImageTransformer",): _Z_IMAGE,
    ("QwenImage21Transformer",): {"img_mlp.gate_up": ("img_mlp.gate_layer", "img_mlp.proj")},
    ("Krea2Transformer",): _KREA_2,
    ("MiniMaxH3Transformer",): _MINIMAX_H3,
    ("CosmosTransformer",): _COSMOS,
    ("CLIPText",): _CLIP,
}

# Under an original name, the two halves of the outputs of these modules' projections are in the other order.
SWAPPED_HALVES = ("AdaLayerNormContinuous", "Flux3AdaLayerNorm", "SwiGLU")

# DiffSynth trains these with a fused QKV that has the queries, keys and values of one head, then those of the next.
INTERLEAVED_BY_DIFFSYNTH = ("MiniMaxH3Transformer3DModel",)

# Parts of original checkpoints that are components of their own in diffusers.
COMPONENT_PREFIXES = {
    "text_embedding_projection": "connectors",
    "diffusion_model.llm_adapter": "text_conditioner",
    "lora_unet.llm_adapter": "text_conditioner",
}
WITHIN_DENOISER = ("connectors",)  # such components whose layers have only the denoiser's prefix

# Layers that have extra inputs in a model's variants, such as FLUX Fill. A LoRA for the base model is zero-padded.
WIDENED_INPUTS = {("FluxTransformer2DModel", "x_embedder")}


def renames_for(component: torch.nn.Module) -> Renames:
    name = type(component).__name__
    if name.startswith("UNet") and hasattr(component, "down_blocks") and hasattr(component, "up_blocks"):
        return _UNET | _numbered_blocks(component)
    return next((table for starts, table in _TABLES.items() if name.startswith(starts)), {})


def _numbered_blocks(unet: torch.nn.Module) -> Renames:
    """The original UNet numbers its layers straight through, where diffusers groups them by resolution."""
    renames: Renames = {}
    for original, ours, number in (("input_blocks", "down_blocks", 1), ("output_blocks", "up_blocks", 0)):
        for level, block in enumerate(getattr(unet, ours)):
            for index in range(len(getattr(block, "resnets", ()))):
                renames[f"^{original}.{number}.0"] = f"{ours}.{level}.resnets.{index}"
                renames[f"^{original}.{number}.1"] = f"{ours}.{level}.attentions.{index}"
                number += 1
            if getattr(block, "downsamplers", None):
                renames[f"^{original}.{number}.0.op"] = f"{ours}.{level}.downsamplers.0.conv"
                number += 1
            if getattr(block, "upsamplers", None):
                last = 2 if hasattr(block, "attentions") else 1
                renames[f"^{original}.{number - 1}.{last}.conv"] = f"{ours}.{level}.upsamplers.0.conv"
    return renames
