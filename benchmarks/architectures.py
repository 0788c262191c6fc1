"""Measures the speed mode on four architectures of one size, over whole requests with `speedup=5`.

    python benchmarks/architectures.py [scenes-flux sd3 wan unet] [--rounds 10] [--without TEXT] [--device cpu]

The random-weight pipelines follow scenes-flux: about 3M weights in the denoiser and 0.2M in the VAE, attention over
64 latent tokens, and 50 steps with CFG. Stock diffusers computes every step. The methods take turns in each round.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from plans import psnr

from contenders import SCENES, STANDARD_CALL, Contender, impasto, interval, setting, stock

PROMPT = "a large red ring on sand"
CALL = dict(num_inference_steps=50, guidance_scale=3.0, negative_prompt="")
CALLS = {
    "scenes-flux": STANDARD_CALL,
    "sd3": dict(CALL, height=64, width=64, max_sequence_length=8),
    "wan": dict(CALL, height=32, width=32, num_frames=13, max_sequence_length=8),
    "unet": dict(CALL, height=64, width=64),
}
PLAIN, SPEED = "Impasto, speedup=5", "Impasto, speedup=5, speed mode"


def sd3(scenes):
    import diffusers
    import transformers

    def clip():
        config = scenes.text_encoder.config.to_dict() | dict(hidden_size=32, projection_dim=32, dtype="float32")
        return transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**config))

    transformer = diffusers.SD3Transformer2DModel(
        sample_size=16,
        in_channels=8,
        out_channels=8,
        num_layers=9,
        num_attention_heads=3,
        attention_head_dim=32,
        joint_attention_dim=64,
        caption_projection_dim=96,
        pooled_projection_dim=64,
        pos_embed_max_size=16,
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=scenes.vae,
        text_encoder=clip(),
        tokenizer=scenes.tokenizer,
        text_encoder_2=clip(),
        tokenizer_2=scenes.tokenizer,
        text_encoder_3=scenes.text_encoder_2,
        tokenizer_3=scenes.tokenizer_2,
    )


def wan(scenes):
    import diffusers

    clips = diffusers.DiffusionPipeline.from_pretrained(Path(SCENES).with_name("clips-wan"))
    transformer = diffusers.WanTransformer3DModel.from_config(clips.transformer.config, num_layers=12)
    vae = diffusers.AutoencoderKLWan.from_config(clips.vae.config, base_dim=8)
    return diffusers.WanPipeline(**clips.components | dict(transformer=transformer, vae=vae))


def unet(scenes):
    import diffusers

    denoiser = diffusers.UNet2DConditionModel(
        sample_size=16,
        in_channels=8,
        out_channels=8,
        block_out_channels=(64, 96),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=3,  # which diffusers reads as the number of heads
        cross_attention_dim=64,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    betas = dict(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    return diffusers.StableDiffusionPipeline(
        unet=denoiser,
        scheduler=diffusers.EulerDiscreteScheduler(steps_offset=1, timestep_spacing="leading", **betas),
        vae=scenes.vae,
        text_encoder=scenes.text_encoder,
        tokenizer=scenes.tokenizer,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def build(name, folder):
    """Return the path of an architecture's pipeline, saving it in `folder` if it has random weights."""
    if name == "scenes-flux":
        return SCENES
    import diffusers
    import torch

    torch.manual_seed(0)
    scenes = diffusers.DiffusionPipeline.from_pretrained(SCENES, dtype=torch.float32)
    {"sd3": sd3, "wan": wan, "unet": unet}[name](scenes).save_pretrained(folder)
    return str(folder)


def start(model, call, device, without):
    """Return each method's warm process, and its request."""
    speed_mode = dict(performance_mode="speed", warmup_request=call | dict(num_inference_steps=2))
    methods = {
        "stock diffusers, eager": ((stock, model, device), call),
        "stock diffusers, compiled": ((stock, model, device, None, True), call),
        PLAIN: ((impasto, model, device), call | dict(speedup=5)),
        SPEED: ((impasto, model, device, speed_mode), call | dict(speedup=5)),
    }
    started = {}
    for name, (arguments, request) in methods.items():
        if name in (PLAIN, SPEED) or not any(text in name for text in without):
            started[name] = Contender(*arguments), request | dict(prompt=PROMPT)
            started[name][0](seed=0, **started[name][1])
    return started


def measure(architecture, methods, rounds):
    """Print a row for each method."""
    found = {name: [] for name in methods}
    for seed in range(rounds):
        for name, (contender, request) in list(methods.items())[:: -1 if seed % 2 else 1]:
            found[name].append(contender(seed=seed, **request))
    worst = min(psnr(ours["pixels"], plain["pixels"]) for ours, plain in zip(found[SPEED], found[PLAIN], strict=True))
    assert worst > 50, f"the speed mode changed an output by more than rounding: {worst:.1f} dB"
    for name, samples in found.items():
        ratios = [theirs["seconds"] / ours["seconds"] for theirs, ours in zip(samples, found[SPEED], strict=True)]
        gain = "{:.2f}x ({:.2f} to {:.2f})".format(statistics.median(ratios), *interval(ratios, statistics.median))
        milliseconds = statistics.median(sample["seconds"] for sample in samples) * 1000
        print(f"| {architecture} | {name} | {milliseconds:.0f} ms | {'' if name == SPEED else gain} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architectures", nargs="*", metavar="NAME", help=f"default: {' '.join(CALLS)}")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--without", nargs="+", default=[], metavar="TEXT", help="leave out stock rows named with this")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if unknown := set(args.architectures) - set(CALLS):
        parser.error(f"no architecture is named {', '.join(unknown)}")
    print(f"{setting(args.device)}\n")
    print("| Architecture | Method | A request | The speed mode's gain over it (95% interval) |\n|---|---|---|---|")
    for name in args.architectures or CALLS:
        with tempfile.TemporaryDirectory() as folder:
            methods = start(build(name, folder), CALLS[name], args.device, args.without)
            measure(name, methods, args.rounds)
            for contender, _ in methods.values():
                contender.close()


if __name__ == "__main__":
    main()
