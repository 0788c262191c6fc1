"""Measures what skipping the ControlNet with the denoiser gains, on SD 1.5's structure at a tenth of its width.

python benchmarks/controlnet.py [--rounds 5] [--size 256] [--device cpu]

The weights are random, so this shows speed only. Both sides get the prompt's embedding, and return latents.
"""

import argparse
import statistics
import time
from unittest import mock

import torch
from PIL import Image

from impasto import Engine

from contenders import interval, setting

STEPS, SPEEDUP = 24, 3


def build():
    import diffusers as D  # after Engine, which configures it

    torch.manual_seed(0)
    unet = D.UNet2DConditionModel(block_out_channels=(32, 64, 128, 128), cross_attention_dim=80, attention_head_dim=1)
    blocks = dict(down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4)
    pipe = D.StableDiffusionControlNetPipeline(
        unet=unet,
        controlnet=D.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(2, 4, 10, 26)),
        vae=D.AutoencoderKL(block_out_channels=(32,) * 4, **blocks),
        scheduler=D.DDIMScheduler(steps_offset=1, clip_sample=False),
        **dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor")),
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def contenders(device, size):
    """Return a function for each way to run the request."""
    pipe = build().to(device)
    engine = Engine.from_pipeline(pipe)
    embeds = torch.randn(2, 1, 77, 80, device=device)
    call = dict(prompt_embeds=embeds[0], negative_prompt_embeds=embeds[1], image=Image.new("RGB", (size, size)))
    call |= dict(num_inference_steps=STEPS, height=size, width=size, output_type="latent")

    def both():
        return engine.generate(seed=0, speedup=SPEEDUP, diffusers_kwargs=call).latents[0]

    def only_denoiser():
        target = "impasto.engine.pipeline.deferred_control.DeferredControl.call"
        with mock.patch(target, lambda self, net, args, kwargs: net(*args, **kwargs)):
            return both()

    assert torch.equal(both(), only_denoiser()), "skipping the ControlNet has changed the output"
    return {
        "stock": lambda: pipe(**call).images.cpu(),
        f"speedup={SPEEDUP}, skipping only the UNet": only_denoiser,
        f"speedup={SPEEDUP}": both,
    }


def measure(runs, times, reverse):
    for name in reversed(runs) if reverse else runs:
        start = time.perf_counter()
        runs[name]()
        times.setdefault(name, []).append(time.perf_counter() - start)


def report(times):
    for name, own in times.items():
        gains = [theirs / ours for theirs, ours in zip(times["stock"], own, strict=True)]
        low, high = interval(gains, statistics.median)
        print(f"{name}: {statistics.median(own):.2f} s, {statistics.median(gains):.2f}x ({low:.2f} to {high:.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    runs, times = contenders(args.device, args.size), {}
    for number in range(args.rounds):
        measure(runs, times, reverse=number % 2)
    print(setting(args.device))
    report(times)


if __name__ == "__main__":
    main()
