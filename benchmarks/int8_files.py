"""Measures `impasto generate` on FLUX.2-klein 4B at full size, from ComfyUI rotated int8 files of random weights.

    python benchmarks/int8_files.py [--device cuda] [--folder DIR] [--no-stock]

The baseline is stock diffusers on the same model in bfloat16, since it cannot read such files. Each runs in its own
process, and starts with its files out of the page cache. The files take 25 GB of disk, and `--folder` keeps them.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import comfy_kitchen  # noqa: F401 (registers its operators)
import diffusers
import psutil
import safetensors.torch
import torch
import transformers

from contenders import setting
from large_models import PROMPT
from weights import drop_from_page_cache

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import original_names
from tiny import parts, text
from weight_files import described

DENOISER = dict(num_attention_heads=24, num_layers=5, num_single_layers=20, joint_attention_dim=7680)
TEXT_ENCODER = dict(hidden_size=2560, intermediate_size=9728, num_hidden_layers=36, num_key_value_heads=8)
FILES = {
    "transformer": "flux-2-klein-4b-int8-convrot.safetensors",
    "text_encoder": "qwen_3_4b_int8_convrot.safetensors",
    "vae": "flux2-vae.safetensors",
}
FLAGS = {"transformer": "--transformer-weights-path", "text_encoder": "--text-encoder-path", "vae": "--vae-path"}
SIZE, STEPS, ROTATION_GROUP = 512, 4, 256
MOST_OF_FILES, ALLOWANCE = 1.3, 2e9  # the bound on private memory


def write(folder):
    """Write the whole model in bfloat16, its configs alone, and the three files."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # one component in memory at a time
        classes = {name: pool.apply(write_component, [folder, name]) for name in FILES}
    index = dict(_class_name="Flux2KleinPipeline", _diffusers_version=diffusers.__version__, is_distilled=True)
    rest = dict(tokenizer=text.tokenizer(512), scheduler=parts.flow(shift=3.0, use_dynamic_shifting=True))
    for name, component in rest.items():
        component.save_pretrained(folder / "bfloat16" / name)
        classes[name] = index_entry(component)
    (folder / "bfloat16/model_index.json").write_text(json.dumps(index | classes))
    shutil.copytree(folder / "bfloat16", folder / "configs", ignore=shutil.ignore_patterns("*.safetensors*"))


def write_component(folder, name):
    """Write a component into the bfloat16 folder and as a single file, and return its entry in `model_index.json`."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32 if name == "vae" else torch.bfloat16)
    if name == "transformer":
        module, naming = diffusers.Flux2Transformer2DModel(**DENOISER, guidance_embeds=False), original_names.FLUX2
    elif name == "text_encoder":
        config = transformers.Qwen3Config(**TEXT_ENCODER, tie_word_embeddings=True)
        module, naming = transformers.Qwen3ForCausalLM(config), dict
    else:
        module, naming = diffusers.AutoencoderKLFlux2(), original_names.IMAGE_VAE
    module.save_pretrained(folder / "bfloat16" / name, max_shard_size="2GB")
    entry, state = index_entry(module), naming(module.state_dict())
    state.pop("lm_head.weight", None)
    del module
    safetensors.torch.save_file(quantized(state), folder / FILES[name])
    return entry


def index_entry(component):
    return [type(component).__module__.partition(".")[0], type(component).__name__]


def quantized(state):
    """Return `state` with the blocks' linear layers in rotated int8. It empties `state`, to save memory."""
    stored = {}
    while state:
        key, tensor = state.popitem()
        if tensor.ndim == 2 and ("_blocks." in key or ".layers." in key):
            layer = key.removesuffix(".weight")
            codes, scale = torch.ops.comfy_kitchen.quantize_int8_convrot_weight(tensor.float(), ROTATION_GROUP)
            description = described(format="int8_tensorwise", convrot=True, convrot_groupsize=ROTATION_GROUP)
            stored |= {key: codes, f"{layer}.weight_scale": scale, f"{layer}.comfy_quant": description}
        else:
            stored[key] = tensor.contiguous()
    return stored


def run_stock(folder, device):
    """Run stock diffusers, and write the part of `--perf-dump-path`'s JSON that the table reads."""

    def mark(*args):
        if device.startswith("cuda"):
            torch.cuda.synchronize()
        marks.append(time.perf_counter())
        return {}

    marks = [time.perf_counter()]
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder / "bfloat16", dtype=torch.bfloat16).to(device)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.text_encoder.register_forward_hook(lambda *args: mark() or None)
    mark()
    call = dict(prompt=PROMPT, height=SIZE, width=SIZE, num_inference_steps=STEPS, guidance_scale=1.0)
    (image,) = pipeline(**call, generator=torch.Generator().manual_seed(1), callback_on_step_end=mark).images
    mark()
    image.save(folder / "stock.png")
    load, encode, *steps, decode = (1000 * (end - start) for start, end in pairwise(marks))
    stages = [dict(duration_ms=duration) for duration in (encode, sum(steps), decode)]
    (folder / "stock.json").write_text(json.dumps(dict(load_duration_ms=load, steps=stages, denoise_steps_ms=steps)))


def measure(command, files, dump):
    """Run the command, and return its row of the table. Memory is sampled every 10 ms."""
    for file in files:
        drop_from_page_cache(file)
    start, private, resident = time.perf_counter(), 0, 0
    process = psutil.Popen(list(map(str, command)), stdout=sys.stderr)
    while process.poll() is None:
        memory = process.memory_info()
        private, resident = max(private, memory.rss - memory.shared), max(resident, memory.rss)
        time.sleep(0.01)
    whole = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"{command[1:3]} failed")
    report = json.loads(dump.read_text())
    assert len(report["denoise_steps_ms"]) == STEPS
    seconds = [report["load_duration_ms"] / 1000, *(stage["duration_ms"] / 1000 for stage in report["steps"]), whole]
    return dict(seconds=seconds, files=sum(map(os.path.getsize, files)), private=private, resident=resident)


def compare(folder, device, with_stock):
    flags = [word for name, file in FILES.items() for word in (FLAGS[name], folder / file)]
    flags += ["--prompt", PROMPT, "--height", SIZE, "--width", SIZE, "--seed", 1, "--device", device]
    flags += ["--output-file-path", folder / "impasto.png", "--perf-dump-path", folder / "impasto.json"]
    command = [sys.executable, "-m", "impasto", "generate", folder / "configs", *flags]
    ours = measure(command, [folder / name for name in FILES.values()], folder / "impasto.json")
    rows = {"Impasto, int8 files": ours}
    if with_stock:
        command = [sys.executable, __file__, "--folder", folder, "--device", device, "--run-stock"]
        files = list((folder / "bfloat16").rglob("*.safetensors"))
        rows["stock diffusers, bfloat16"] = stock = measure(command, files, folder / "stock.json")
    print(f"{setting(device)}\n")
    print("| Method | Load | Encode | Denoise | Decode | Whole command | Files | Peak private | Peak resident |")
    print("|---" * 9 + "|")
    for name, row in rows.items():
        sizes = [f"{row[key] / 1e9:.2f} GB" for key in ("files", "private", "resident")]
        print("|", " | ".join([name, *(f"{seconds:.1f} s" for seconds in row["seconds"]), *sizes]), "|")
    if with_stock:
        ratios = (theirs / mine for mine, theirs in zip(ours["seconds"], stock["seconds"], strict=True))
        print("| Speed against stock |", " | ".join(f"{ratio:.2f}x" for ratio in ratios), "| | | |")
    bound = MOST_OF_FILES * ours["files"] + ALLOWANCE
    print(f"\nThe bound on private memory is {bound / 1e9:.2f} GB.")
    if ours["private"] > bound:
        sys.exit("The peak is over the bound.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, help="where the files are kept, and are written if they are missing")
    parser.add_argument("--no-stock", action="store_true")
    parser.add_argument("--run-stock", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run_stock:
        return run_stock(options.folder, options.device)
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        if not (folder / "configs").is_dir():
            write(folder)
        compare(folder, options.device, not options.no_stock)


if __name__ == "__main__":
    main()
