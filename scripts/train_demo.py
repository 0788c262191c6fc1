"""Make the demo: train scenes-flux's denoiser further, on scenes that a CPU can learn in about an hour.

    python scripts/train_demo.py benchmarks/scenes-flux CENTRED --places 1 --minutes 6
    python scripts/train_demo.py CENTRED OUT --places 3 --minutes 60

scenes-flux, from train_scenes.py, draws rough shapes of any size and position. To make them easier to learn, each size
here has one radius, and shapes lie on a grid of whole tokens: in the middle, or in one of nine places.
The VAE is not trained, as it already reconstructs scenes at about 38 dB. score_demo.py judges the result.
"""

import argparse
import itertools
import random
import shutil
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import FluxPipeline
from safetensors.torch import save_file
from torch import Tensor
from train_scenes import (
    COLOURS,
    GROUNDS,
    LATENT_CHANNELS,
    RADII,
    SHAPES,
    SIZE,
    TEXT_LEN,
    draw_ground,
    draw_shape,
    optimise,
)

SCENES = list(itertools.product(RADII, COLOURS, SHAPES, GROUNDS))
RADIUS = {"small": 0.335, "large": 0.585}
SIDE = 8  # tokens
PITCH = 2 * (SIZE // SIDE) / (SIZE - 1)  # of a token, where the image runs from -1 to 1


@torch.no_grad()
def encode_pairs(pipe: FluxPipeline, count: int, places: int) -> tuple[Tensor, Tensor]:
    """Return packed latents (count, 2, tokens, channels) of scenes that differ only in position, and labels."""
    offsets = [(place - (places - 1) / 2) * PITCH for place in range(places)]
    labels, config, latents = torch.arange(count) % len(SCENES), pipe.vae.config, []
    for batch in labels.split(25):
        images = []
        for size, colour, shape, ground in (SCENES[label] for label in batch):
            image = draw_ground(ground)
            images += [draw_shape(image, shape, colour, RADIUS[size], *random.choices(offsets, k=2)) for _ in range(2)]
        latent = (pipe.vae.encode(torch.stack(images)).latent_dist.mean - config.shift_factor) * config.scaling_factor
        latents.append(pipe._pack_latents(latent.contiguous(), len(images), LATENT_CHANNELS, 2 * SIDE, 2 * SIDE))
    return torch.cat(latents).unflatten(0, (count, 2)), labels


def mix_in_rival(clean: Tensor, rival: Tensor, t: Tensor) -> Tensor:
    """Give half of the noisier samples patches of `rival`, which has the shape in another place.

    A sampler that has not settled on one place meets such latents. No true scene shows them, so a model that is not
    taught to drop the weaker shape fuses the two.
    """
    count = len(clean)
    patches = F.interpolate(torch.randn(count, 1, 4, 4), SIDE, mode="bilinear").view(count, -1, 1)
    share = (0.45 * torch.rand(count, 1, 1) + 0.35 * patches).clamp(0, 1)
    return torch.lerp(clean, rival, share * ((t > 0.5) & (torch.rand_like(t) < 0.5)))


def loss_weights(predicted: Tensor) -> Tensor:
    """Return weights (n, tokens, 1), of mean one, that are high on and around what stands out in predicted latents.

    Most of the plain loss is the ground's unpredictable texture. Weights taken from the prediction depend only on the
    model's inputs, so the best prediction stays the same; the true shape's mask would bias it towards more paint.
    """
    tones = predicted.unflatten(2, (LATENT_CHANNELS, 4)).mean(3)
    contrast = (tones - tones.mean(1, keepdim=True)).square().sum(2).view(-1, 1, SIDE, SIDE)
    near = (contrast + F.avg_pool2d(contrast, 3, 1, 1)).view(len(predicted), -1, 1)
    return 0.25 + 0.75 * near / (near.mean(1, keepdim=True) + 1e-8)


def train(pipe: FluxPipeline, pairs: Tensor, labels: Tensor, minutes: float, lr: float) -> None:
    model = pipe.transformer
    model.compile_repeated_blocks()
    image_ids = pipe._prepare_latent_image_ids(1, SIDE, SIDE, "cpu", torch.float32)
    prompts = ["", *("a {} {} {} on {}".format(*scene) for scene in SCENES)]
    with torch.no_grad():
        text, pooled, text_ids = pipe.encode_prompt(prompts, None, max_sequence_length=TEXT_LEN)

    def loss(batch: int = 24) -> Tensor:
        pick, first = torch.randint(len(pairs), (batch,)), torch.randint(2, (batch,))
        prompt = (labels[pick] + 1) * (torch.rand(batch) > 0.1)  # the empty prompt, for CFG
        clean, rival = pairs[pick, first], pairs[pick, 1 - first]
        # Mostly the high noise at which the shape is decided; the uniform quarter keeps both ends trained.
        times = torch.where(torch.rand(batch) < 0.25, torch.rand(batch), torch.sigmoid(torch.randn(batch) + 1))
        t = times.clamp(min=1e-3)[:, None, None]
        noisy = torch.lerp(mix_in_rival(clean, rival, t), torch.randn_like(clean), t)
        velocity = model(noisy, text[prompt], pooled[prompt], t.flatten(), image_ids, text_ids).sample
        return (loss_weights(noisy - t * velocity.detach()) * (velocity - (noisy - clean) / t).square()).mean()

    loss().backward()  # compile outside the budget
    optimise(model, loss, minutes, lr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--places", type=int, choices=[1, 3], required=True, help="along each side")
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--lr", type=float, default=1.5e-3)
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    pipe = FluxPipeline.from_pretrained(args.source, dtype=torch.float32)
    shutil.copytree(args.source, args.out)
    train(pipe, *encode_pairs(pipe, 8000, args.places), args.minutes, args.lr)
    # The weights alone, as save_pretrained would write the source's path into the configuration.
    weights = {name: weight.half() for name, weight in pipe.transformer.state_dict().items()}
    save_file(weights, args.out / "transformer/diffusion_pytorch_model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
