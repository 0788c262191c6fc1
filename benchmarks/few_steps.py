"""Times whole requests of four steps, by stage, on models of real width. The weights are random: nothing downloads.

    python benchmarks/few_steps.py image|klein|video [--device cuda] [--rounds N] [--folder DIR] [--only NAME ...]

image has three of FLUX.1's blocks and its VAE. klein is FLUX.2-klein 4B with its text encoder, which Impasto reads from
int8 files. video is Wan 2.1 1.3B with its VAE. Each contender has its own process, and they take turns, except on
klein, where two do not fit in memory. The error is that of the pixels, relative to the first contender's.

For OpenVINO, run `pip install --no-deps openvino`, which leaves out its telemetry.
"""

import argparse
import functools
import importlib.util
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import diffusers
import numpy as np
import torch

import int8_files
from contenders import Contender, setting
from large_models import PROMPT, RECIPES

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from tiny_decoders import write_real_size

TINY_DECODER = "tiny-decoder.safetensors"
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def stock(folder, device, call, precision, change=None):
    """Return a function that runs stock diffusers, after `change` has been applied to the pipeline."""
    dtypes = {"default": DTYPES[precision]} | ({"vae": torch.float32} if "num_frames" in call else {})
    pipe, marks = diffusers.DiffusionPipeline.from_pretrained(folder / "bfloat16", dtype=dtypes).to(device), []
    pipe.set_progress_bar_config(disable=True)
    if change:
        change(pipe)

    def mark(*_):
        if device != "cpu":
            torch.accelerator.synchronize()
        marks.append(time.perf_counter())

    pipe.transformer.register_forward_pre_hook(mark)
    pipe.transformer.register_forward_hook(mark)

    def run(seed, **changes):
        marks.clear()
        mark()
        output = pipe(prompt=PROMPT, generator=torch.Generator().manual_seed(seed), **call | changes)
        mark()
        run.stages = [end - start for start, end in pairwise([*marks[:2], *marks[-2:]])]
        return (output.frames[0] * 255).round() if "frames" in output else output.images[0]

    return run


def compile_with_torch(pipe):
    pipe.transformer.compile_repeated_blocks(dynamic=False)
    pipe.vae.decoder.to(memory_format=torch.channels_last).compile(dynamic=False)


def compile_with_openvino(pipe):
    """Convert the denoiser and the decoder at their first calls. OpenVINO computes in bfloat16 where the CPU has it."""
    for module in (pipe.transformer, pipe.vae.decoder):
        module.forward = OpenVinoModule(module)


class OpenVinoModule(torch.nn.Module):
    """Stands in for a module's `forward`. Its arguments that are not tensors stay those of the first call."""

    def __init__(self, module):
        super().__init__()
        self.original, self.compiled = type(module).forward.__get__(module), None
        self.parts = torch.nn.ModuleList(module.children())  # so that the trace finds the weights

    def forward(self, *tensors):
        count = len(tensors) - len(self.names)
        output = self.original(*tensors[:count], **self.kwargs | dict(zip(self.names, tensors[count:], strict=True)))
        self.is_tuple = isinstance(output, tuple)
        return output[0] if self.is_tuple else output

    def __call__(self, *args, **kwargs):
        import openvino

        self.names = [name for name, value in kwargs.items() if torch.is_tensor(value)]
        tensors = (*args, *(kwargs[name] for name in self.names))
        if self.compiled is None:
            self.kwargs = kwargs
            traced = torch.jit.trace_module(self, {"forward": tensors}, check_trace=False)
            graph = openvino.convert_model(traced, example_input=tensors, input=[list(t.shape) for t in tensors])
            self.compiled = openvino.Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
        output = torch.from_numpy(self.compiled([tensor.numpy() for tensor in tensors])[0])
        return (output,) if self.is_tuple else output


def impasto(folder, device, call, options, tiny=False, from_files=False):
    from impasto import Engine

    if tiny:
        options, call = options | dict(tiny_decoder=folder / TINY_DECODER), call | dict(use_tiny_decoder=True)
    if from_files:
        options = options | {
            flag[2:].replace("-", "_"): folder / int8_files.FILES[name] for name, flag in int8_files.FLAGS.items()
        }
    if "performance_mode" in options:
        options = options | dict(warmup_request=call | dict(num_inference_steps=1))
    path = folder / ("configs" if from_files else "bfloat16")
    engine = Engine.from_pretrained(path, device=device, embedding_cache_mb=0, **options)
    for choice in engine.stats()["speed"]:
        print(f"    {choice['what']}: {choice['chosen']} {choice['ms']} {choice['failed'] or ''}", file=sys.stderr)

    def run(seed, **changes):
        result = engine.generate(PROMPT, seed=seed, **call | changes)
        run.stages = [milliseconds / 1000 for milliseconds in result.metrics["stages"].values()]
        return (result.frames or result.images)[0]

    return run


@dataclass(frozen=True)
class Case:
    """A model, its call, and the contenders: for each name, a function of the folder, the device and the call."""

    write: object
    call: dict
    contenders: dict
    takes_turns: bool = True


def write_recipe(recipe, folder):
    recipe.save_all_but_weights(folder / "bfloat16")
    recipe.denoiser_on("cpu", torch.bfloat16).save_pretrained(folder / "bfloat16/transformer")


def write_video(folder):
    write_recipe(RECIPES["wan"], folder)
    write_real_size("taew2_1", folder).rename(folder / TINY_DECODER)


def write_klein(folder):
    int8_files.write(folder)
    write_real_size("taef2", folder).rename(folder / TINY_DECODER)


def _stock(precision, change=None):
    return functools.partial(stock, precision=precision, change=change)


def _impasto(tiny=False, from_files=False, **options):
    return functools.partial(impasto, options=options, tiny=tiny, from_files=from_files)


SPEED, INT8, INT8_VAE = dict(performance_mode="speed"), dict(quantization="int8-matmul"), dict(int8_convolutions="vae")
THREE_BLOCKS = replace(RECIPES["flux"], config=dict(num_layers=1, num_single_layers=2))
CASES = {
    "image": Case(
        functools.partial(write_recipe, THREE_BLOCKS),
        dict(height=384, width=384, max_sequence_length=64, num_inference_steps=4),
        {
            "stock, bfloat16": _stock("bf16"),
            "stock, float32, compiled": _stock("fp32", compile_with_torch),
            "OpenVINO": _stock("fp32", compile_with_openvino),
            "speed mode, bfloat16": _impasto(**SPEED, dit_precision="bf16"),
            "`int8-matmul`": _impasto(**INT8),
            "speed mode, `int8-matmul`, int8 VAE": _impasto(**SPEED, **INT8, **INT8_VAE),
        },
    ),
    "klein": Case(
        write_klein,
        dict(height=int8_files.SIZE, width=int8_files.SIZE, num_inference_steps=4, guidance_scale=1.0),
        {
            "stock, bfloat16": _stock("bf16"),
            "int8 files": _impasto(from_files=True),
            "speed mode, int8 files, tiny decoder": _impasto(**SPEED, from_files=True, tiny=True),
        },
        takes_turns=False,
    ),
    "video": Case(
        write_video,
        dict(height=256, width=256, num_frames=9, num_inference_steps=4, guidance_scale=1.0),
        {
            "stock, float32": _stock("fp32"),
            "stock, bfloat16": _stock("bf16"),
            "tiny decoder": _impasto(tiny=True),
            "speed mode, `int8-matmul`, tiny decoder": _impasto(**SPEED, **INT8, tiny=True),
        },
    ),
}


def measure(case, names, folder, device, rounds):
    """Return each contender's timed runs."""
    found = {name: [] for name in names}
    for group in [names] if case.takes_turns else [[name] for name in names]:
        contenders = {}
        for name in group:
            print(f"{name}: loading", file=sys.stderr)
            contenders[name] = Contender(case.contenders[name], folder, device, case.call)
            if case.takes_turns or device != "cpu":  # otherwise a warm-up takes minutes, and changes little
                contenders[name](seed=0, num_inference_steps=1)
        for seed in range(rounds):
            for name, contender in contenders.items():
                found[name].append(run := contender(seed=seed))
                print(f"{name}: {run['seconds']:.2f} s", file=sys.stderr)
        for contender in contenders.values():
            contender.close()
    return found


def report(found, device):
    print(f"{setting(device)}\n")
    print("| Method | Encode | Denoise | Decode | A request | Speed (range of rounds) | Peak memory | Error |")
    print("|---" * 8 + "|")
    baseline = next(iter(found.values()))
    for name, runs in found.items():
        times = np.median([[*run["stages"], run["seconds"]] for run in runs], axis=0)
        ratios = [theirs["seconds"] / ours["seconds"] for ours, theirs in zip(runs, baseline, strict=True)]
        speed = f"{statistics.median(ratios):.2f}x" + (f" ({min(ratios):.2f} to {max(ratios):.2f})" if runs[1:] else "")
        ours, theirs = (each[0]["pixels"].astype(float) for each in (runs, baseline))
        error = (
            "" if "tiny" in name else f"{np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - theirs.mean()):.3f}"
        )
        cells = [
            name,
            *(f"{seconds:.2f} s" for seconds in times),
            speed,
            f"{runs[-1]['peak_mb'] / 1024:.1f} GiB",
            error,
        ]
        print("|", " | ".join(cells), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=CASES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where the model is kept, and is written if it is missing")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the contenders, of which the first is the baseline")
    options = parser.parse_args()
    case = CASES[options.model]
    names = options.only or list(case.contenders)
    if unknown := set(names) - set(case.contenders):
        parser.error(f"unknown contenders {unknown}; there are {list(case.contenders)}")
    if options.device != "cpu":
        names = [name for name in names if name != "OpenVINO" and "int8 VAE" not in name]
    if "OpenVINO" in names and not importlib.util.find_spec("openvino"):
        print("OpenVINO is left out, as it is not installed", file=sys.stderr)
        names.remove("OpenVINO")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        if not (folder / "bfloat16").is_dir():
            case.write(folder)
        report(measure(case, names, folder, options.device, options.rounds), options.device)


if __name__ == "__main__":
    main()
