"""Converts a diffusers state dict to the names, fused layers and row order of the model's original checkpoint.

The tables run the other way than the converters under test, so that a mistake in one is not repeated in the other.
"""

import re
from dataclasses import dataclass

import torch

from tiny import DEPTH


@dataclass
class Naming:
    """The naming of an original checkpoint. Calling it converts a diffusers state dict.

    `renames` are patterns with replacements, applied in order. A `#` and a digit mark a part of a fused layer.
    """

    renames: list[tuple[str, str]]
    swapped: str = "^$"  # matches the original keys whose two halves are in the other order
    flat: str = "^$"  # matches the original keys that are stored flattened

    def __call__(self, state):
        parts = {}
        for key, tensor in state.items():
            for pattern, replacement in self.renames:
                key = re.sub(pattern, replacement, key)
            tensor = torch.cat(tensor.chunk(2)[::-1]) if re.search(self.swapped, key) else tensor
            parts[key] = tensor.flatten() if re.search(self.flat, key) else tensor
        fused = {}
        for key in sorted(parts):
            fused.setdefault(re.sub(r"#\d", "", key), []).append(parts[key])
        return {key: torch.cat(tensors) if len(tensors) > 1 else tensors[0] for key, tensors in fused.items()}

    def restore(self, module, state):
        """Load a state dict with original names into a diffusers module."""
        own = module.state_dict()
        values = torch.full((sum(tensor.numel() for tensor in own.values()),), torch.nan)
        indices = torch.arange(len(values)).split([tensor.numel() for tensor in own.values()])
        indices = {key: index.view(own[key].shape) for key, index in zip(own, indices, strict=True)}
        for key, index in self(indices).items():
            values[index] = state[key].float()
        module.load_state_dict({key: values[index] for key, index in indices.items()})


def _fused(ours, theirs):
    return [(ours.format(letter), f"{theirs}#{index}") for index, letter in enumerate("qkv")]


_FLUX_BLOCKS = [
    (r"^transformer_blocks", "double_blocks"),
    (r"^single_transformer_blocks", "single_blocks"),
    (r"attn\.norm_q\.weight", "attn.norm.query_norm.scale"),
    (r"attn\.norm_k\.weight", "attn.norm.key_norm.scale"),
    (r"attn\.norm_added_q\.weight", "txt_attn.norm.query_norm.scale"),
    (r"attn\.norm_added_k\.weight", "txt_attn.norm.key_norm.scale"),
]
_FLUX = [
    *_FLUX_BLOCKS,
    (r"^(double_blocks\.\d+)\.attn\.(?=to_[qkv]|to_out|norm)", r"\1.img_attn."),
    *_fused(r"img_attn\.to_{}", "img_attn.qkv"),
    *_fused(r"attn\.add_{}_proj", "txt_attn.qkv"),
    (r"img_attn\.to_out\.0", "img_attn.proj"),
    (r"attn\.to_add_out", "txt_attn.proj"),
    (r"\.ff\.", ".img_mlp."),
    (r"\.ff_context\.", ".txt_mlp."),
    (r"net\.0\.proj|linear_in", "0"),
    (r"net\.2|linear_out", "2"),
    (r"\.attn\.norm\.", ".norm."),
    (r"^x_embedder", "img_in"),
    (r"^context_embedder", "txt_in"),
    (r"^time_\w+_embed\.timestep_embedder", "time_in"),
    (r"^time_\w+_embed\.guidance_embedder", "guidance_in"),
    (r"^time_text_embed\.text_embedder", "vector_in"),
    (r"linear_1", "in_layer"),
    (r"linear_2", "out_layer"),
    (r"^proj_out", "final_layer.linear"),
    (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
]
FLUX = Naming(
    [
        *_FLUX,
        (r"norm1\.linear", "img_mod.lin"),
        (r"norm1_context\.linear", "txt_mod.lin"),
        (r"norm\.linear", "modulation.lin"),
        *_fused(r"attn\.to_{}", "linear1"),
        (r"proj_mlp", "linear1#3"),
        (r"\.proj_out", ".linear2"),
    ],
    swapped="adaLN",
)
FLUX2 = Naming(
    [
        *_FLUX,
        (r"attn\.to_qkv_mlp_proj", "linear1"),
        (r"attn\.to_out", "linear2"),
        (r"(stream_modulation\w*)\.linear", r"\1.lin"),
    ],
    swapped="adaLN",
)
FLUX3 = Naming(
    [
        *_FLUX_BLOCKS,
        (r"attn\.to_([qkv])", r"\1_proj"),
        (r"attn\.to_out\.0", "attn_out"),
        (r"attn\.norm", "norm"),
        (r"ff\.linear", "mlp"),
        (r"^mode_blocks", "content_mode_blocks"),
        (r"^x_embedders", "emb_in"),
        (r"^context_embedder", "txt_in"),
        (r"^timestep_embedder\.linear_1", "time_in.in_layer"),
        (r"^timestep_embedder\.linear_2", "time_in.out_layer"),
        (r"(modulations\.\w+)\.linear", r"\1.lin"),
        (r"^proj_out", "final_layer.image.linear"),
        (r"^norm_out\.linear", "final_layer.image.adaLN_modulation.1"),
    ],
    swapped="adaLN",
)
WAN = Naming(
    [
        (r"^scale_shift_table", "head.modulation"),
        (r"scale_shift_table", "modulation"),
        (r"attn1", "self_attn"),
        (r"attn2", "cross_attn"),
        (r"to_out\.0", "o"),
        (r"to_", ""),
        (r"net\.0\.proj", "0"),
        (r"net\.2", "2"),
        (r"^condition_embedder\.(time|text)_embedder\.linear_1", r"\1_embedding.0"),
        (r"^condition_embedder\.(time|text)_embedder\.linear_2", r"\1_embedding.2"),
        (r"^condition_embedder\.time_proj", "time_projection.1"),
        (r"^proj_out", "head.head"),
        (r"norm2", "norm3"),
    ]
)
Z_IMAGE = Naming(
    [
        (r"^all_(\w+)\.2-1", r"\1"),
        *_fused(r"attention\.to_{}", "attention.qkv"),
        (r"to_out\.0", "out"),
        (r"norm_([qk])\b", r"\1_norm"),
    ]
)
QWEN_IMAGE_21 = Naming([(r"img_mlp\.gate_layer", "img_mlp.gate_up#0"), (r"img_mlp\.proj", "img_mlp.gate_up#1")])
KREA2 = Naming(
    [
        (r"^img_in", "first"),
        (r"^time_embed\.linear_1", "tmlp.0"),
        (r"^time_embed\.linear_2", "tmlp.2"),
        (r"^time_mod_proj", "tproj.1"),
        (r"^txt_in\.norm\.weight", "txtmlp.0.scale"),
        (r"^txt_in\.linear_1", "txtmlp.1"),
        (r"^txt_in\.linear_2", "txtmlp.3"),
        (r"^text_fusion", "txtfusion"),
        (r"^transformer_blocks", "blocks"),
        (r"^final_layer\.norm\.weight", "last.norm.scale"),
        (r"^final_layer\.scale_shift_table", "last.modulation.lin"),
        (r"^final_layer", "last"),
        (r"scale_shift_table", "mod.lin"),
        (r"to_gate", "gate"),
        (r"to_out\.0", "wo"),
        (r"to_([qkv])", r"w\1"),
        (r"norm_([qk])\.weight", r"qknorm.\1norm.scale"),
        (r"\.ff\.", ".mlp."),
        (r"norm1\.weight", "prenorm.scale"),
        (r"norm2\.weight", "postnorm.scale"),
    ],
    flat=r"\.mod\.lin",
)
MINIMAX_H3 = Naming(
    [
        (r"^transformer_blocks|(?<=^token_refiner\.)refiner_blocks", "blocks"),
        (r"^proj_in", "video_patch_proj"),
        (r"^audio_proj_in", "audio_patch_proj"),
        (r"^proj_out", "final_layer.video_out"),
        (r"^audio_proj_out", "final_layer.audio_out"),
        (r"^time_embedder\.linear_1", "time_embedder.proj_in"),
        (r"^time_embedder\.linear_2", "time_embedder.proj_out"),
        (r"^context_embedder", "condition_proj"),
        (r"^norm_out\.norm", "final_layer.norm"),
        (r"^norm_out\.linear", "final_layer.adaln_proj.linear"),
        *_fused(r"attn\.to_{}", "attn.qkv_proj"),
        (r"attn\.norm_([qk])", r"attn.\1_norm"),
        (r"to_out\.0", "out_proj"),
        (r"ff\.net\.0\.proj", "mlp.fc1"),
        (r"ff\.net\.2", "mlp.fc2"),
    ],
    swapped=r"mlp\.fc1",
)
HUNYUAN_VIDEO_15 = Naming(
    [
        (r"^x_embedder", "img_in"),
        (r"^cond_type_embed", "cond_type_embedding"),
        *[
            (rf"^image_embedder\.{ours}", f"vision_in.proj.{index}")
            for ours, index in (("norm_in", 0), ("linear_1", 1), ("linear_2", 3), ("norm_out", 4))
        ],
        (r"^context_embedder_2\.norm", "byt5_in.layernorm"),
        (r"^context_embedder_2\.linear_", "byt5_in.fc"),
        (r"^time_embed\.timestep_embedder", "time_in"),
        (r"^context_embedder\.time_text_embed\.timestep_embedder", "txt_in.t_embedder"),
        (r"\b(time_in|t_embedder)\.linear_1", r"\1.mlp.0"),
        (r"\b(time_in|t_embedder)\.linear_2", r"\1.mlp.2"),
        (r"^context_embedder\.time_text_embed\.text_embedder", "txt_in.c_embedder"),
        (r"^context_embedder\.proj_in", "txt_in.input_embedder"),
        (r"^context_embedder\.token_refiner\.refiner_blocks", "txt_in.individual_token_refiner.blocks"),
        (r"^transformer_blocks(\.\d+)\.attn\.(?=to_[qkv]|to_out|norm_[qk])", r"double_blocks\1.img_attn."),
        (r"^transformer_blocks(\.\d+)\.attn\.", r"double_blocks\1.txt_attn."),
        (r"^transformer_blocks(\.\d+)\.ff\.", r"double_blocks\1.img_mlp."),
        (r"^transformer_blocks", "double_blocks"),
        (r"\.attn\.", ".self_attn."),
        *_fused(r"_attn\.(?:to_|add_){}(?:_proj)?\b", "_attn_qkv"),
        (r"_attn\.(?:to_out\.0|to_add_out)", "_attn_proj"),
        (r"_attn\.norm_(?:added_)?([qk])", r"_attn_\1_norm"),
        (r"\.ff\.", ".mlp."),
        (r"\.ff_context\.", ".txt_mlp."),
        (r"net\.0\.proj", "fc1"),
        (r"net\.2", "fc2"),
        (r"norm1\.linear", "img_mod.linear"),
        (r"norm1_context\.linear", "txt_mod.linear"),
        (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
        (r"norm_out\.linear", "adaLN_modulation.1"),
        (r"^proj_out", "final_layer.linear"),
    ],
    swapped=r"^final_layer\.adaLN",
)
LONGCAT = Naming([(r"^time_embed\.", "time_text_embed."), *FLUX.renames], swapped="adaLN")
SD3 = Naming(
    [
        (r"^pos_embed\.pos_embed", "pos_embed"),
        (r"^pos_embed\.proj", "x_embedder.proj"),
        (r"^time_text_embed\.timestep_embedder", "t_embedder"),
        (r"^time_text_embed\.text_embedder", "y_embedder"),
        (r"linear_(\d)", lambda match: f"mlp.{2 * int(match[1]) - 2}"),
        (r"^proj_out", "final_layer.linear"),
        (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
        (r"^transformer_blocks(\.\d+)\.(?=.*(add_|_context))", r"joint_blocks\1.context_block."),
        (r"^transformer_blocks(\.\d+)\.", r"joint_blocks\1.x_block."),
        *_fused(r"(to|add)_{}(_proj)?\b", "qkv"),
        (r"to_out\.0|to_add_out", "proj"),
        (r"norm1(_context)?\.linear", "adaLN_modulation.1"),
        (r"ff(_context)?\.net\.0\.proj", "mlp.fc1"),
        (r"ff(_context)?\.net\.2", "mlp.fc2"),
    ],
    swapped=rf"(^final_layer|\.{DEPTH - 1}\.context_block)\.adaLN",
)
LTX2 = Naming(
    [
        (r"proj_in", "patchify_proj"),
        (r"time_embed\.", "adaln_single."),
        (r"prompt_adaln", "prompt_adaln_single"),
        (r"^av_cross_attn_(?:\w+?_(?=\w2\w_gate))?(\w+)", r"av_ca_\1_adaln_single"),
        (r"(video|audio)_a2v_cross_attn_scale_shift_table", r"scale_shift_table_a2v_ca_\1"),
        (r"norm_([qk])\b", r"\1_norm"),
    ]
)
LTX2_CONNECTORS = Naming(
    [
        (r"^(\w*)text_proj_in", r"text_embedding_projection.\1aggregate_embed"),
        (r"^(video|audio)_connector", r"model.diffusion_model.\1_embeddings_connector"),
        (r"transformer_blocks", "transformer_1d_blocks"),
        (r"norm_([qk])\b", r"\1_norm"),
    ]
)
LTX2_VOCODER = Naming(
    [
        (r"upsamplers", "ups"),
        (r"resnets", "resblocks"),
        (r"conv_in", "conv_pre"),
        (r"(conv|act)_out", r"\1_post"),
        (r"downsample\.filter", "downsample.lowpass.filter"),
    ]
)
ANIMA = Naming(
    [
        (r"^transformer_blocks", "blocks"),
        (r"^patch_embed\.proj", "x_embedder.proj.1"),
        (r"^time_embed\.t_embedder", "t_embedder.1"),
        (r"^time_embed\.norm", "t_embedding_norm"),
        (r"^proj_out", "final_layer.linear"),
        (r"^norm_out\.linear_", "final_layer.adaln_modulation."),
        (r"norm1\.linear_", "adaln_modulation_self_attn."),
        (r"norm2\.linear_", "adaln_modulation_cross_attn."),
        (r"norm3\.linear_", "adaln_modulation_mlp."),
        (r"attn1", "self_attn"),
        (r"attn2", "cross_attn"),
        (r"to_out\.0", "output_proj"),
        (r"to_([qkv])", r"\1_proj"),
        (r"norm_([qk])\b", r"\1_norm"),
        (r"ff\.net\.0\.proj", "mlp.layer1"),
        (r"ff\.net\.2", "mlp.layer2"),
    ]
)
UNCHANGED = Naming([])


def _unet_block(match):
    """For the tiny SDXL, which has one layer in a block."""
    way, block, kind, index = match[1], int(match[2]), match[3], int(match[4])
    if way == "down":
        index = f"{2 * block + 2}.0" if "samplers" in kind else f"{2 * block + index + 1}.{int(kind == 'attentions')}"
        return f"input_blocks.{index}"
    index = f"{2 * block + 1}.2" if "samplers" in kind else f"{2 * block + index}.{int(kind == 'attentions')}"
    return f"output_blocks.{index}"


SDXL = Naming(
    [
        *[
            (rf"(resnets\.\d)\.{ours}", rf"\1.{theirs}")
            for ours, theirs in dict(
                norm1="in_layers.0",
                conv1="in_layers.2",
                norm2="out_layers.0",
                conv2="out_layers.3",
                time_emb_proj="emb_layers.1",
                conv_shortcut="skip_connection",
            ).items()
        ],
        (r"downsamplers\.0\.conv", "downsamplers.0.op"),
        (r"^(down|up)_blocks\.(\d)\.(\w+)\.(\d)", _unet_block),
        (r"^mid_block\.resnets\.(\d)", lambda match: f"middle_block.{2 * int(match[1])}"),
        (r"^mid_block\.attentions\.0", "middle_block.1"),
        (r"^conv_in", "input_blocks.0.0"),
        (r"^time_embedding\.linear_(\d)", lambda match: f"time_embed.{2 * int(match[1]) - 2}"),
        (r"^add_embedding\.linear_(\d)", lambda match: f"label_emb.0.{2 * int(match[1]) - 2}"),
        (r"^conv_norm_out", "out.0"),
        (r"^conv_out", "out.2"),
    ]
)
OPEN_CLIP = Naming(
    [
        (r"^(text_model\.)?embeddings\.position_embedding\.weight", "positional_embedding"),
        (r"^(text_model\.)?embeddings\.", ""),
        (r"^(text_model\.)?final_layer_norm", "ln_final"),
        (r"^(text_model\.)?encoder\.layers", "transformer.resblocks"),
        *_fused(r"self_attn\.{}_proj\.", "attn.in_proj_"),
        (r"self_attn", "attn"),
        (r"layer_norm", "ln_"),
        (r"fc1", "c_fc"),
        (r"fc2", "c_proj"),
    ]
)
_LDM_MIDDLE = [
    (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"to_([qkv])", r"\1"),
    (r"(down|up)_blocks\.(\d)\.resnets", r"\1.\2.block"),
    (r"(down|up)_blocks\.(\d)\.\1samplers\.0", r"\1.\2.\1sample"),
]
IMAGE_VAE = Naming(
    [
        (r"up_blocks\.(\d)", lambda match: f"up_blocks.{3 - int(match[1])}"),
        *_LDM_MIDDLE,
        (r"group_norm", "norm"),
        (r"to_out\.0", "proj_out"),
        (r"conv_norm_out", "norm_out"),
        (r"conv_shortcut", "nin_shortcut"),
    ]
)
HUNYUAN_VIDEO_15_VAE = Naming(_LDM_MIDDLE)
MINIMAX_H3_VAE = Naming(
    [
        *_fused(r"attn\.to_{}", "attn.QKV"),
        *_LDM_MIDDLE,
        (r"QKV", "to_qkv"),
        (r"conv_shortcut", "nin_shortcut"),
        (r"proj_in", "x_embedder"),
        (r"to_out\.0", "to_out"),
        (r"net\.0\.proj", "w1"),
        (r"net\.2", "w2"),
    ],
    swapped=r"ff\.w1",
)
# For a tiny VAE with one residual block in a level of the encoder, and so two in the decoder.
NESTED_WAN_VAE = Naming(
    [
        *[
            (rf"(resnets\.\d)\.{ours}\b", rf"\1.{theirs}")
            for ours, theirs in dict(
                norm1="residual.0", conv1="residual.2", norm2="residual.3", conv2="residual.6", conv_shortcut="shortcut"
            ).items()
        ],
        (r"mid_block\.resnets\.(\d)", lambda match: f"middle.{2 * int(match[1])}"),
        (r"mid_block\.attentions\.0", "middle.1"),
        (r"downsampler\.", "resnets.1."),
        (r"upsampler\.", "resnets.2."),
        (r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
        (r"conv_in|^quant_conv", "conv1"),
        (r"^post_quant_conv", "conv2"),
        (r"norm_out", "head.0"),
        (r"conv_out", "head.2"),
    ]
)
# For Wan 2.1's VAE, which numbers the layers of each half straight through. Its decoder has four in a level.
FLAT_WAN_VAE = Naming(
    [
        (r"down_blocks\.(\d+)", r"downsamples.resnets.\1"),
        (r"upsamplers\.0", "resnets.3"),
        (r"up_blocks\.(\d)\.resnets\.(\d)", lambda match: f"upsamples.resnets.{4 * int(match[1]) + int(match[2])}"),
        *[(pattern.replace(r"\d)", r"\d+)"), theirs) for pattern, theirs in NESTED_WAN_VAE.renames],
        (r"samples\.resnets", "samples"),
    ]
)
_LLAMA_CPP = dict(
    input_layernorm="attn_norm", post_attention_layernorm="ffn_norm", o_proj="attn_output", embed_tokens="token_embd"
)
LLAMA_CPP = Naming(
    [
        (r"^model\.|self_attn\.|mlp\.", ""),
        (r"^layers", "blk"),
        (r"^norm", "output_norm"),
        (r"^lm_head", "output"),
        (r"\b([qkv])_proj", r"attn_\1"),
        (r"\b([qk])_norm", r"attn_\1_norm"),
        (r"(gate|up|down)_proj", r"ffn_\1"),
        *_LLAMA_CPP.items(),
    ]
)
LLAMA_CPP_T5 = Naming(
    [
        (r"^shared", "token_embd"),
        (r"^encoder\.final_layer_norm", "enc.output_norm"),
        (r"^encoder\.block", "enc.blk"),
        (r"layer\.0\.layer_norm", "attn_norm"),
        (r"layer\.1\.layer_norm", "ffn_norm"),
        (r"layer\.0\.SelfAttention\.relative_attention_bias", "attn_rel_b"),
        (r"layer\.0\.SelfAttention\.", "attn_"),
        (r"layer\.1\.DenseReluDense\.wi_0", "ffn_gate"),
        (r"layer\.1\.DenseReluDense\.wi_1", "ffn_up"),
        (r"layer\.1\.DenseReluDense\.wo", "ffn_down"),
    ]
)

DENOISERS = {
    "flux": FLUX,
    "flux2klein": FLUX2,
    "flux3": FLUX3,
    "wan21": WAN,
    "zimage": Z_IMAGE,
    "qwenimage": UNCHANGED,
    "qwenimage21": QWEN_IMAGE_21,
    "krea2": KREA2,
    "minimax-h3": MINIMAX_H3,
    "hunyuanvideo15": HUNYUAN_VIDEO_15,
}
