"""Measures the PSNR of the trained models with sol_attn, against the same run with dense attention.

    python benchmarks/sparse_attention.py [--samples N] [--steps N]

The models were trained on sequences of about one 64-token block, which sol_attn computes exactly. So each is measured
twice: at its own size with the blocks shrunk to 4 tokens, which only the eager form allows, and with real blocks at a
size that it was not trained on. Neither predicts a large model's decibels, nor the CUDA kernel's rounding to int8.
"""

import argparse
import importlib
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from plans import CLIPS, CLIPS_CALL, FIRST_SEED, clip_prompts, unseen_prompts

from impasto import Engine, ImpastoWarning
from impasto.models.attention import kernels

from contenders import SCENES, STANDARD_CALL, setting

SETTINGS = {
    "Defaults": {},
    "`tau` 2": dict(tau=2),
    "No dense steps": dict(dense_steps=0),
    "No sinks": dict(sink_tokens=0),
}


def pixels(engine, request, **settings):
    result = engine.generate(**request, accelerators={"sol_attn": settings})
    return np.asarray((result.images or result.frames)[0], float)


def score(engine, requests, dense, settings):
    """Return the mean and the worst PSNR."""
    errors = [np.mean((pixels(engine, r, **settings) - d) ** 2) for r, d in zip(requests, dense, strict=True)]
    scores = 10 * np.log10(255**2 / np.array(errors))
    return f"{scores.mean():.1f} dB ({scores.min():.1f})"


def row(engine, requests, block, columns):
    eager = importlib.import_module("comfy_kitchen.backends.eager.sol_attn")
    dense = [pixels(engine, request, dense_steps=request["num_inference_steps"]) for request in requests]
    with mock.patch.object(eager, "BLOCK", block), mock.patch.object(kernels, "_BLOCK", block):
        return [score(engine, requests, dense, SETTINGS[name]) if name in columns else "" for name in SETTINGS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ImpastoWarning)
    print(f"{setting('cpu')}\n\n| Model | Size | Block | {' | '.join(SETTINGS)} |\n{'|---' * (3 + len(SETTINGS))}|")
    sparse = dict(attention_backend="sol_attn", attention_backend_config=dict(min_tokens=1))
    for path, call, prompts, larger, columns in [
        (SCENES, STANDARD_CALL, unseen_prompts(options.samples), 160, SETTINGS),
        (CLIPS, CLIPS_CALL, clip_prompts()[: options.samples], 96, SETTINGS.keys() - {"No sinks"}),  # it has none
    ]:
        with Engine.from_pretrained(path, device="cpu", **sparse) as engine:
            for size, block, measured in [(call["height"], 4, columns), (larger, 64, ["Defaults"])]:
                sized = call | dict(height=size, width=size, num_inference_steps=options.steps)
                requests = [sized | dict(prompt=prompt, seed=seed) for seed, prompt in enumerate(prompts, FIRST_SEED)]
                cells = [Path(path).name, f"{size} x {size}", str(block), *row(engine, requests, block, measured)]
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
