"""Score a pipeline's shapes against their true outlines, and draw a contact sheet.

    python scripts/score_demo.py src/impasto/models/demo-flux sheet.png

The outlines are tried at every size and place, so the score knows nothing of where a model was taught to draw.
A shape is correct if the requested outline fits it better than any other, with an IoU of at least MIN_IOU. The
bundled demo gets 392 of its 400 prompts correct, with one seed each.
"""

import argparse
import itertools
import random
from pathlib import Path

import torch
from diffusers import FluxPipeline
from PIL import Image
from torch import Tensor
from train_scenes import COLOURS, GROUNDS, RADII, SHAPES, SIZE, TEXT_LEN, draw_batch

Scene = tuple[str, ...]  # its size, colour, shape and ground

KINDS = list(itertools.product(SHAPES, RADII))  # the rows of a contact sheet
MIN_IOU = 0.85


def paint_mask(images: Tensor, scenes: list[Scene]) -> Tensor:
    """Mask the pixels of images in [0, 1] that are nearer to a shade of the named colour than to one of the ground."""
    colour = torch.tensor([COLOURS[scene[1]] for scene in scenes])[:, None]
    dark, light = torch.tensor([GROUNDS[scene[3]][:2] for scene in scenes]).split(1, 1)
    tones = dark + (light - dark) * torch.linspace(0, 1, 12)[:, None]
    ground = torch.cat([tones * shadow for shadow in (0.6, 0.8, 1.0)], 1)
    paint = (colour * torch.linspace(0.78, 1.1, 9)[:, None]).clamp(max=1)
    pixels = images.flatten(2).mT.contiguous()
    to_paint, to_ground = (torch.cdist(pixels, palette).amin(2) for palette in (paint, ground))
    return (to_paint < to_ground).view(-1, SIZE, SIZE).float()


def overlaps(masks: Tensor) -> Tensor:
    """Return each mask's best IoU with each true shape, over radii and half-pixel positions: (masks, shapes)."""
    axis = torch.linspace(-1, 1, SIZE)
    radius = torch.linspace(0.22, 0.68, 32)[:, None, None]
    grids = [(axis + dx, axis[:, None] + dy) for dx, dy in itertools.product((0, 1 / SIZE), repeat=2)]
    templates = torch.stack([torch.cat([f(x / radius, y / radius) < 0 for x, y in grids]) for f in SHAPES.values()])
    spectra, areas = torch.fft.rfft2(templates.float()).conj().resolve_conj(), templates.sum((2, 3))
    best = []
    for mask in masks:
        shared = torch.fft.irfft2(torch.fft.rfft2(mask) * spectra).amax((2, 3))
        best.append((shared / (mask.sum() + areas - shared)).amax(1))
    return torch.stack(best)


def score(title: str, images: Tensor, scenes: list[Scene]) -> None:
    """A shape is right when its own template fits best, and fits to MIN_IOU."""
    ious = overlaps(paint_mask(images, scenes))
    asked = torch.tensor([list(SHAPES).index(scene[2]) for scene in scenes])
    own, nearest = ious.gather(1, asked[:, None])[:, 0], ious.argmax(1) == asked
    right = nearest & (own >= MIN_IOU)
    each = ", ".join(f"{name} {right[asked == i].sum()}/{(asked == i).sum()}" for i, name in enumerate(SHAPES))
    print(
        f"{title}: {right.float().mean():.1%} right ({each}); "
        f"own template fits best {nearest.float().mean():.1%}; mean IoU {own.mean():.3f}"
    )


def generate(pipe: FluxPipeline, scenes: list[Scene], first_seed: int) -> Tensor:
    """Generate with the demo's own settings."""
    images: Tensor = pipe(
        ["a {} {} {} on {}".format(*scene) for scene in scenes], negative_prompt=[""] * len(scenes), true_cfg_scale=3.0,
        height=SIZE, width=SIZE, max_sequence_length=TEXT_LEN, num_inference_steps=50, output_type="pt",
        generator=[torch.Generator().manual_seed(first_seed + i) for i in range(len(scenes))],
    ).images  # fmt: skip
    return images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("sheet", type=Path)
    parser.add_argument("--columns", type=int, default=40, help="images of each shape and size; 40 are every prompt")
    parser.add_argument("--seed", type=int, default=0, help="of the first image")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    drawn, captions = draw_batch(40)
    score("true scenes", drawn / 2 + 0.5, [(*words[1:4], words[5]) for words in map(str.split, captions)])

    pipe = FluxPipeline.from_pretrained(args.model, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    colours, grounds = list(COLOURS), list(GROUNDS)
    scenes: list[Scene] = [
        (size, colours[(column + row) % len(colours)], shape, grounds[(column + row) % len(grounds)])
        for column in range(args.columns)
        for row, (shape, size) in enumerate(KINDS)
    ]
    images = torch.cat([generate(pipe, scenes[i : i + 20], args.seed + i) for i in range(0, len(scenes), 20)])
    grid = images.unflatten(0, (args.columns, -1)).permute(1, 3, 0, 4, 2).reshape(len(KINDS) * SIZE, -1, 3)
    Image.fromarray((grid * 255).round().byte().numpy()).save(args.sheet)
    score("generated", images, scenes)


if __name__ == "__main__":
    main()
