"""Measures whether loading weights in parallel is faster, on a sharded bfloat16 checkpoint of random weights.

    python benchmarks/weights.py [--device cuda] [--rounds 3]

A load ends when every weight is on the device, or on a CPU has been read once, since files are only mapped at first.
Cold means that the files were dropped from this system's page cache; a disk or a host may have a cache of its own.
"""

import argparse
import functools
import itertools
import mmap
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import diffusers
import torch
import transformers

from contenders import setting

PARTS = {"transformer": diffusers.FluxTransformer2DModel, "text_encoder": transformers.T5EncoderModel}


def write(folder):
    text = transformers.T5Config(d_model=1024, d_ff=4096, num_heads=16, num_layers=12)
    with torch.device("meta"):
        models = PARTS["transformer"](num_layers=7, num_single_layers=10, num_attention_heads=8)
        models = models, PARTS["text_encoder"](text)
    noise = torch.randn(2**26, dtype=torch.bfloat16)
    for name, model in zip(PARTS, models, strict=True):
        torch.nn.Module.to(model, torch.bfloat16).to_empty(device="cpu")
        for weight in model.parameters():
            weight.data.view(-1).copy_(noise[: weight.numel()])
        model.save_pretrained(folder / name, max_shard_size="150MB")
    return sorted(folder.rglob("*.safetensors"))


def drop_from_page_cache(file):
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(file):
    buffer = bytearray(2**22)
    with file.open("rb", buffering=0) as opened:
        while opened.readinto(buffer):
            pass


def load(folder, dtype, device, name):
    model = PARTS[name].from_pretrained(folder / name, dtype=dtype).to(device)
    for weight in model.parameters():
        weight.view(-1)[:: mmap.PAGESIZE // weight.element_size()].sum().item()


def sequential(load, files):
    """Load as Impasto does by default. Transformers has threads of its own."""
    list(map(load, PARTS))


def shards_in_threads(load, files):
    """Load as Impasto does in speed mode."""
    with mock.patch("diffusers.models.modeling_utils.HF_ENABLE_PARALLEL_LOADING", True):
        sequential(load, files)


def no_threads(load, files):
    with mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):
        sequential(load, files)


def files_read_in_threads(load, files):
    with ThreadPoolExecutor(4) as pool:
        pool.map(read, files)
        sequential(load, files)


METHODS = [sequential, no_threads, shards_in_threads, files_read_in_threads]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    diffusers.utils.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        files = write(Path(folder))
        size = sum(file.stat().st_size for file in files) / 1e9
        print(f"{setting(options.device)}\n{size:.2f} GB in {len(files)} files. Seconds: median (least to most)\n")
        print("| Loaded as | Cache |", " | ".join(way.__name__.replace("_", " ") for way in METHODS), "|")
        print("|---" * (2 + len(METHODS)) + "|")
        for dtype, prepare in itertools.product((torch.bfloat16, torch.float32), (drop_from_page_cache, read)):
            seconds = {way: [] for way in METHODS}
            for _, way in itertools.product(range(options.rounds), METHODS):
                list(map(prepare, files))
                start = time.perf_counter()
                way(functools.partial(load, Path(folder), dtype, options.device), files)
                seconds[way].append(time.perf_counter() - start)
            cells = [f"{statistics.median(s):.2f} ({min(s):.2f} to {max(s):.2f})" for s in seconds.values()]
            print(
                f"| {dtype} | {'cold' if prepare is drop_from_page_cache else 'warm'} | {' | '.join(cells)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
