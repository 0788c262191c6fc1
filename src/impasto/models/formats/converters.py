"""Converters from original and ComfyUI checkpoint names to those of diffusers and transformers.

Diffusers' own single-file converters are used where it has them. The tables here cover classes that it has none for.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeAlias

import diffusers
import torch

from impasto.models.formats.pruned import TABLE
from impasto.models.formats.tracing import Converter, StateDict

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Component: TypeAlias = "diffusers.ModelMixin | PreTrainedModel"
Renames = tuple[tuple[str, str], ...]  # patterns and their replacements, applied in order

_HUNYUAN_VIDEO_15: Renames = (
    (r"^time(_r)?_in\.", r"time_embed.timestep_embedder\1."),
    (r"^txt_in\.t_embedder", "context_embedder.time_text_embed.timestep_embedder"),
    (r"(embedder(?:_r)?)\.(?:mlp\.0|in_layer)", r"\1.linear_1"),
    (r"(embedder(?:_r)?)\.(?:mlp\.2|out_layer)", r"\1.linear_2"),
    (r"^txt_in\.c_embedder", "context_embedder.time_text_embed.text_embedder"),
    (r"^txt_in\.input_embedder", "context_embedder.proj_in"),
    (r"^txt_in\.individual_token_refiner\.blocks", "context_embedder.token_refiner.refiner_blocks"),
    (r"^byt5_in\.layernorm", "context_embedder_2.norm"),
    (r"^byt5_in\.fc", "context_embedder_2.linear_"),
    (r"^vision_in\.proj\.0", "image_embedder.norm_in"),
    (r"^vision_in\.proj\.1", "image_embedder.linear_1"),
    (r"^vision_in\.proj\.3", "image_embedder.linear_2"),
    (r"^vision_in\.proj\.4", "image_embedder.norm_out"),
    (r"^img_in", "x_embedder"),
    (r"^cond_type_embedding", "cond_type_embed"),
    (r"^double_blocks", "transformer_blocks"),
    (r"^final_layer\.linear", "proj_out"),
    (r"(^final_layer\.)?adaLN_modulation\.1", "norm_out.linear"),
    (r"img_mod\.linear", "norm1.linear"),
    (r"txt_mod\.linear", "norm1_context.linear"),
    (r"img_attn_([qk])_norm", r"attn.norm_\1"),
    (r"txt_attn_([qk])_norm", r"attn.norm_added_\1"),
    (r"(?:img|self)_attn_proj", "attn.to_out.0"),
    (r"txt_attn_proj", "attn.to_add_out"),
    (r"(?:img|self)_attn_([qkv])\b", r"attn.to_\1"),
    (r"txt_attn_([qkv])\b", r"attn.add_\1_proj"),
    (r"\.(?:img_)?mlp\.", ".ff."),
    (r"\.txt_mlp\.", ".ff_context."),
    (r"\.fc1\.", ".net.0.proj."),
    (r"\.fc2\.", ".net.2."),
)
_HUNYUAN_VIDEO_15_VAE: Renames = (
    (r"\.(down|up)\.(\d+)\.block\.", r".\1_blocks.\2.resnets."),
    (r"\.(down|up)\.(\d+)\.\1sample\.", r".\1_blocks.\2.\1samplers.0."),
    (r"\.mid\.block_1\.", ".mid_block.resnets.0."),
    (r"\.mid\.block_2\.", ".mid_block.resnets.1."),
    (r"\.mid\.attn_1\.([qkv])\.", r".mid.attn_1.to_\1."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
)
# Wan 2.2's VAE nests its blocks. Diffusers' converter expects the flat list of Wan 2.1's.
_NESTED_WAN_VAE: Renames = (
    (r"^conv1\.", "quant_conv."),
    (r"^conv2\.", "post_quant_conv."),
    (r"coder\.conv1\.", "coder.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    (r"\.(down|up)samples\.(\d+)\.\1samples\.\d+\.(resample|time_conv)", r".\1_blocks.\2.\1sampler.\3"),
    (r"\.(down|up)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),
    (r"\.residual\.0\.", ".norm1."),
    (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."),
    (r"\.residual\.6\.", ".conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
)
_LTX2_CONNECTORS: Renames = (
    (r"^model\.diffusion_model\.", ""),
    (r"_embeddings_connector", "_connector"),
    (r"transformer_1d_blocks", "transformer_blocks"),
    (r"^text_embedding_projection\.(\w*)aggregate_embed", r"\1text_proj_in"),
    (r"\b([qk])_norm\b", r"norm_\1"),
)
_LTX2_VOCODER: Renames = (
    (r"\bups\b", "upsamplers"),
    (r"\bresblocks\b", "resnets"),
    (r"\bconv_pre\b", "conv_in"),
    (r"\b(conv|act)_post\b", r"\1_out"),
    (r"\bdownsample\.lowpass\b", "downsample"),
)
_MINIMAX_H3_VAE: Renames = (
    *_HUNYUAN_VIDEO_15_VAE,
    (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"\.x_embedder\.", ".proj_in."),
    (r"\.to_out\.", ".to_out.0."),
    (r"\.ff\.w1\.", ".ff.net.0.proj."),
    (r"\.ff\.w2\.", ".ff.net.2."),
)
# Other architectures are refused, because llama.cpp reorders or offsets their weights, such as Gemma's norms.
_GGUF_ARCHITECTURES = ("llama", "qwen2", "qwen2vl", "qwen3", "qwen3vl", "t5", "t5encoder")
_CLIP_L_WIDTH = 768


def converters_for(model: Component, metadata: Mapping[str, str]) -> Iterator[Converter]:
    """Yield a converter for each naming that a file may use for this model, the library's own naming first."""
    if isinstance(model, diffusers.ModelMixin):
        yield model._fix_state_dict_keys_on_load  # renames attention layers that an old diffusers saved
        names = [base.__name__ for base in type(model).__mro__]
        yield from (functools.partial(convert, model) for name in names if (convert := _CONVERTERS.get(name)))
        yield from (functools.partial(_by_diffusers, name, model) for name in names if name in _diffusers_converters())
        return
    yield functools.partial(_by_unwrapped_name, model)
    if model.config.model_type == "clip_text_model":
        yield functools.partial(_open_clip, model)
    if architecture := metadata.get("general.architecture"):
        yield functools.partial(_llama_cpp, architecture, model)


def _diffusers_converters() -> dict[str, Callable[..., StateDict]]:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    return {name: entry["checkpoint_mapping_fn"] for name, entry in SINGLE_FILE_LOADABLE_CLASSES.items()}


def _by_diffusers(class_name: str, model: diffusers.ModelMixin, state: StateDict) -> StateDict:
    if class_name == "UNet2DConditionModel":  # its converter looks for the UNet in a whole checkpoint
        state = {f"model.diffusion_model.{key}": tensor for key, tensor in state.items()}
    return dict(_diffusers_converters()[class_name](checkpoint=state, config=dict(model.config)))


def _renamed(renames: Renames, model: diffusers.ModelMixin, state: StateDict) -> StateDict:
    def rename(key: str) -> str:
        return functools.reduce(lambda name, rule: re.sub(rule[0], rule[1], name), renames, key)

    return {rename(key): tensor for key, tensor in state.items()}


def _swapped_halves(tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat(tensor.chunk(2)[::-1])


def _hunyuan_video_15(model: diffusers.ModelMixin, state: StateDict) -> StateDict:
    for key in [key for key in state if "_attn_qkv." in key]:
        state |= {key.replace("qkv", part): rows for part, rows in zip("qkv", state.pop(key).chunk(3), strict=True)}
    for key in [key for key in state if key.startswith("final_layer.adaLN_modulation.")]:
        state[key] = _swapped_halves(state[key])  # diffusers has the scale before the shift
    return _renamed(_HUNYUAN_VIDEO_15, model, state)


def _flux2_vae(model: diffusers.ModelMixin, state: StateDict) -> StateDict:
    state = _renamed(((r"^(?:en|de)coder\.(?=(?:post_)?quant_conv)", ""),), model, state)
    statistics = {key: tensor for key, tensor in state.items() if key.startswith("bn.")}
    return _by_diffusers("AutoencoderKL", model, state) | statistics


def _ltx23(model: diffusers.ModelMixin, state: StateDict) -> StateDict:
    """Rename the prompt's AdaLN first. Diffusers' converter is written for LTX-2.0, which has none."""
    state = _renamed(((r"prompt_adaln_single", "prompt_adaln"),), model, state)
    return _by_diffusers("LTX2VideoTransformer3DModel", model, state)


def _minimax_h3_pruned(model: diffusers.ModelMixin, state: StateDict) -> StateDict:
    table = {"time_embedder.table": state.pop(TABLE)} if TABLE in state else {}
    return _by_diffusers("MiniMaxH3Transformer3DModel", model, state) | table


def _minimax_h3_vae(model: diffusers.ModelMixin, state: StateDict) -> StateDict:
    for key in [key for key in state if ".to_qkv." in key]:
        # The fused rows are interleaved by head: Q, K and V of the first head, then those of the next.
        parts = state.pop(key).unflatten(0, (model.config.decoder_num_attention_heads, 3, -1)).unbind(1)
        state |= {key.replace("qkv", name): part.flatten(0, 1) for name, part in zip("qkv", parts, strict=True)}
    for key in [key for key in state if ".ff.w1." in key]:
        state[key] = _swapped_halves(state[key])  # diffusers has the values before the gates
    return _renamed(_MINIMAX_H3_VAE, model, state)


def _with_weight_norm(model: diffusers.ModelMixin, state: StateDict) -> StateDict:
    """Split each plain weight into the `weight_g` and `weight_v` that the model's weight norm expects."""
    own = model.state_dict().keys()
    for key in [key for key in state if f"{key}_g" in own]:
        weight = state.pop(key).float()
        length = torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.ndim)), keepdim=True)
        state |= {f"{key}_g": length, f"{key}_v": torch.where(length > 0, weight, 1)}
    return state


_nested_wan_vae = functools.partial(_renamed, _NESTED_WAN_VAE)
# By class name. These are tried before diffusers' converter for the class.
_CONVERTERS: dict[str, Callable[[diffusers.ModelMixin, StateDict], StateDict]] = {
    "AutoencoderKLFlux2": _flux2_vae,
    "AutoencoderKLHunyuanVideo15": functools.partial(_renamed, _HUNYUAN_VIDEO_15_VAE),
    "AutoencoderKLMiniMaxH3": _minimax_h3_vae,
    "AutoencoderKLMiniMaxH3Audio": _with_weight_norm,
    "AutoencoderKLQwenImage": functools.partial(_by_diffusers, "AutoencoderKLWan"),
    "AutoencoderKLQwenImage21": _nested_wan_vae,
    "AutoencoderKLWan": _nested_wan_vae,
    "HunyuanVideo15Transformer3DModel": _hunyuan_video_15,
    "LTX2TextConnectors": functools.partial(_renamed, _LTX2_CONNECTORS),
    "LTX2VideoTransformer3DModel": _ltx23,
    "LTX2Vocoder": functools.partial(_renamed, _LTX2_VOCODER),
    "LTX2VocoderWithBWE": functools.partial(_renamed, _LTX2_VOCODER),
    "MiniMaxH3Transformer3DModel": _minimax_h3_pruned,
}


def _without_wrappers(key: str) -> str:
    """Strip wrapper modules from a key. Which ones a file has depends on the transformers version that saved it."""
    key = re.sub(r"\b(?:model|language_model|text_model|transformer)\.", "", key)
    return re.sub(r"^(?:vision_tower\.|vision_model\.)+", "vision.", key)


def _by_unwrapped_name(model: "PreTrainedModel", state: StateDict) -> StateDict:
    own = model.state_dict().keys()
    names = {_without_wrappers(key): key for key in own}
    converted = {key if key in own else names.get(_without_wrappers(key), key): tensor for key, tensor in state.items()}
    if "text_projection.weight" in own and model.config.hidden_size == _CLIP_L_WIDTH:
        converted.setdefault("text_projection.weight", torch.eye(_CLIP_L_WIDTH))  # SD3's files leave it out
    return converted


def _open_clip(model: "PreTrainedModel", state: StateDict) -> StateDict:
    from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

    return _by_unwrapped_name(model, convert_open_clip_checkpoint(model, state, prefix=""))


def _llama_cpp(architecture: str, model: "PreTrainedModel", state: StateDict) -> StateDict:
    """Convert a text encoder's GGUF file from llama.cpp's names, using the table in the gguf package."""
    import gguf

    if architecture not in _GGUF_ARCHITECTURES:
        raise ValueError(f"its architecture is {architecture}, and the supported are {', '.join(_GGUF_ARCHITECTURES)}")
    config = model.config.get_text_config()
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table, names = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for key in model.state_dict():
        spellings = (key, f"model.{_without_wrappers(key)}")
        if name := next(filter(None, (table.get_name(k, (".weight", ".bias")) for k in spellings)), None):
            names[name] = key
    if architecture == "llama":  # llama.cpp interleaves the two halves of each head's queries and keys
        for key in [key for key in state if key.endswith((".attn_q.weight", ".attn_k.weight"))]:
            heads = config.num_attention_heads if ".attn_q." in key else config.num_key_value_heads
            state[key] = state[key].unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
    return {names.get(key, key): tensor for key, tensor in state.items()}
