"""Writes tiny random weights and reference images with upstream Bagel. Arguments: CHECKOUT FOLDER CALLS."""

import ast
import json
import sys
from pathlib import Path

import torch
from accelerate import load_checkpoint_and_dispatch
from PIL import Image
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from reference_cache import reference_block_cache

checkout, folder, calls = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
sys.path.insert(0, str(checkout))
torch.manual_seed(0)

words = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
files = {
    "vocab.json": {word: index for index, word in enumerate(words)},
    "tokenizer_config.json": {},
    "llm_config.json": sizes | {"vocab_size": len(words) + 4, "num_hidden_layers": 4, "num_key_value_heads": 2},
    "vit_config.json": sizes | {"num_hidden_layers": 2, "patch_size": 14, "image_size": 980},
}
for name, data in files.items():
    (folder / name).write_text(json.dumps(data))
(folder / "merges.txt").write_text("#version: 0.2\n")
save_file(__import__("modeling").autoencoder.load_ae(None)[0].state_dict(), folder / "ae.safetensors")

# The upstream demo builds the model. Run its statements up to the choice of GPUs, without the Gradio page.
app = {}
sys.argv[1:] = ["--model_path", str(folder)]
for statement in ast.parse((checkout / "app.py").read_text()).body:
    if (line := ast.unparse(statement)).startswith("device_map"):
        break
    if "gradio" not in line:
        exec(line, app)

shapes = app["model"].state_dict()
weights = {key: torch.randn(like.shape) / like.shape[-1] ** 0.5 + ("norm" in key) for key, like in shapes.items()}
save_file({key: value.bfloat16() for key, value in weights.items()}, folder / "ema.safetensors", {"format": "pt"})
model = load_checkpoint_and_dispatch(app["model"], str(folder / "ema.safetensors"), {"": "cpu"}, dtype=torch.bfloat16)
parts = {name: app[name] for name in ("vae_model", "tokenizer", "vae_transform", "vit_transform", "new_token_ids")}
inferencer = app["InterleaveInferencer"](model.eval(), **parts)


def denoising(inputs):
    return None if inputs["update_past_key_values"] else inputs["past_key_values"]


for name, call in calls.items():
    torch.manual_seed(call.pop("seed"))
    image = Image.open(call.pop("image")) if "image" in call else None
    with reference_block_cache(model.language_model.model.layers, call.pop("mask", None), denoising):
        inferencer(image=image, **call)["image"].save(folder.parent / f"{name}.png")
