"""Measures the PSNR of the trained models in int8, against the same run in float32: alone, in batches, and with a plan.

    python benchmarks/int8_fidelity.py [--samples N]

The files are written by convert-to-quant, and the encoder is T5. The plan is tuned in float32, on other prompts and
seeds.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

from plans import CLIPS, CLIPS_CALL, FIRST_SEED, PROMPTS, clip_prompts, unseen_prompts

from impasto import Engine, ImpastoWarning

from contenders import SCENES, STANDARD_CALL, setting

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import original_names
from helpers import arrays, psnr, together
from loading import own_pipeline
from weight_files import write_quantized

SPEEDUP, TUNED_ON, FLOOR_DB = 5, 8, 42


def int8_files(path, naming, folder):
    pipeline = own_pipeline(path)
    encoder = pipeline.components.get("text_encoder_2", pipeline.text_encoder).state_dict()
    del encoder["encoder.embed_tokens.weight"]
    states = dict(transformer_weights_path=naming(pipeline.transformer.state_dict()), text_encoder_path=encoder)
    return {key: write_quantized(folder / f"{key}.sft", state, "rotated-int8") for key, state in states.items()}


def outputs(engine, requests, plan):
    """Return the output of each request, for each method."""
    plan = plan.model_dump(mode="json")
    plan["fitted_for"]["fingerprint"] = engine.processor.checkpoint.fingerprint  # so that every method has one plan
    found = {
        "alone": [engine.generate(**request) for request in requests],
        "batched": [job.result() for job in together(engine, requests)],
        "planned": [engine.generate(**request, cache_plan=plan) for request in requests],
    }
    assert max(engine.stats()["batch_sizes"]) > 1, engine.stats()["batch_obstacles"]
    return {way: [arrays(result) for result in results] for way, results in found.items()}


def compare(path, naming, call, tuned_on, prompts, folder):
    """Print a row for each method, and return their mean PSNRs."""
    requests = [call | dict(prompt=prompt, seed=seed) for seed, prompt in enumerate(prompts, FIRST_SEED)]
    with Engine.from_pretrained(path, device="cpu") as engine:
        plan = engine.tune(tuned_on, speedup=SPEEDUP, techniques="forecast", **call)
        expected = outputs(engine, requests, plan)
    methods = {
        "Rotated int8 files of the denoiser and encoder": int8_files(path, naming, folder),
        "`int8-matmul`": dict(quantization="int8-matmul"),
        "`int8-matmul`, the encoder too": dict(quantization="int8-matmul", text_encoder_quantization="int8-matmul"),
    }
    for method, options in methods.items():
        with Engine.from_pretrained(path, device="cpu", **options) as engine:
            scores = [list(map(psnr, found, expected[way])) for way, found in outputs(engine, requests, plan).items()]
        cells = [f"{sum(each) / len(each):.1f} dB ({min(each):.1f})" for each in scores]
        print("|", " | ".join([Path(path).name, method, *cells]), "|", flush=True)
        yield from (sum(each) / len(each) for each in scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=16)
    samples = parser.parse_args().samples
    warnings.simplefilter("ignore", ImpastoWarning)
    print(f"{setting('cpu')}\n\n| Model | Method | Alone | In batches | With a {SPEEDUP}x plan |\n{'|---' * 5}|")
    scenes = PROMPTS.read_text().splitlines()[:TUNED_ON], unseen_prompts(samples)
    clips = clip_prompts()[:TUNED_ON], clip_prompts()[TUNED_ON:][:samples]
    with tempfile.TemporaryDirectory() as folder:
        means = [*compare(SCENES, original_names.FLUX, STANDARD_CALL, *scenes, Path(folder))]
        means += compare(CLIPS, original_names.WAN, CLIPS_CALL, *clips, Path(folder))
    if min(means) < FLOOR_DB:
        sys.exit(f"A mean is under {FLOOR_DB} dB.")


if __name__ == "__main__":
    main()
