"""Writes tiny random weights and reference images with upstream HunyuanImage-3. Arguments: CHECKOUT FOLDER CALLS."""

import importlib
import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

from reference_cache import reference_block_cache

checkout, folder, calls = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
sys.path.insert(0, checkout)
code = importlib.import_module("hunyuan_image_3.hunyuan")
torch.manual_seed(0)

SIDE = 64
letters = {letter: index for index, letter in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
plain = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
plain.pre_tokenizer, plain.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=plain, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>"
)
special = ["boi", "eoi", "img", "cfg", "timestep", f"img_size_{SIDE}"]
special += [end + name for name in ("answer", "think", "recaption") for end in ("", "/")]
tokenizer.add_tokens(
    [f"<{token}>" for token in (*special, *(f"img_ratio_{n}" for n in range(33)))], special_tokens=True
)
tokenizer.save_pretrained(folder)

sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
vit = {"num_hidden_layers": 1, "num_channels": 3, "patch_size": 16, "num_patches": 4, "layer_norm_eps": 1e-6}
vit |= {"attention_dropout": 0, "hidden_act": "gelu", "_attn_implementation": "sdpa"}
vae = {"in_channels": 3, "out_channels": 3, "latent_channels": 4, "block_out_channels": [32] * 3, "layers_per_block": 1}
vae |= {"ffactor_spatial": 4, "ffactor_temporal": 2, "sample_size": SIDE, "sample_tsize": 2, "scaling_factor": 0.5}
config = code.HunyuanImage3Config(
    **sizes,
    vocab_size=len(tokenizer),
    num_hidden_layers=4,
    num_key_value_heads=1,
    num_experts=4,
    moe_topk=2,
    moe_intermediate_size=16,
    use_mixed_mlp_moe=True,
    use_qk_norm=True,
    rope_scaling={"type": "custom"},
    initializer_range=0.1,
    image_base_size=SIDE,
    vae_downsample_factor=[4, 4],
    patch_embed_hidden_dim=32,
    vae=vae,
    vit=sizes | vit,
    vit_processor={},
    vit_aligner={"projector_type": "linear", "input_dim": 32, "n_embed": 32},
)
model = code.HunyuanImage3ForCausalMM(config)
for weight in model.parameters():
    if weight.ndim > 1 and not weight.any():  # some layers start at zero, and would hide the stack's output
        torch.nn.init.normal_(weight, std=0.05)
model.generation_config = transformers.GenerationConfig(
    **{"diff_infer_steps": 8, "diff_guidance_scale": 5.0, "flow_shift": 3.0, "max_length": 512, "do_sample": True},
    **{"sequence_template": "instruct", "drop_think": False, "use_system_prompt": "None", "bot_task": "image"},
    disable_compile=True,
)
model.bfloat16().save_pretrained(folder)


def denoising(inputs):
    return inputs["past_key_value"] if inputs["mode"] == "gen_image" else None


for name, call in calls.items():
    model = code.HunyuanImage3ForCausalMM.from_pretrained(folder, attn_implementation="sdpa", dtype="auto")
    model.load_tokenizer(str(folder))
    model.generation_config.update(**call.pop("settings", {}))
    torch.manual_seed(call["seed"])
    with reference_block_cache(model.model.layers, call.pop("mask", None), denoising):
        model.generate_image(**call).save(folder.parent / f"{name}.png")
