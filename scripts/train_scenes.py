"""Train a small text-to-image flow model on drawn scenes and save it as a stock FluxPipeline.

    python scripts/train_scenes.py OUT_DIR [--vae-minutes 7] [--minutes 35]

Random weights say nothing about what a cache does to an image, so fidelity is measured on this.
"""

import argparse
import copy
import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import CLIPTextConfig, CLIPTextModel, PreTrainedTokenizerFast, T5Config, T5EncoderModel

SIZE, TEXT_LEN, TEXT_DIM, LATENT_CHANNELS = 64, 8, 64, 8
COLOURS = {
    "red": (0.9, 0.1, 0.1), "yellow": (1.0, 0.9, 0.1), "blue": (0.1, 0.2, 0.95), "white": (0.97, 0.97, 0.97),
    "black": (0.05, 0.05, 0.05), "orange": (1.0, 0.5, 0.0), "purple": (0.6, 0.1, 0.8), "pink": (1.0, 0.5, 0.75),
}  # fmt: skip
GROUNDS = {  # dark tone, light tone, spectral slope of the texture
    "grass": ((0.05, 0.3, 0.05), (0.45, 0.75, 0.25), 1.0),
    "sand": ((0.65, 0.5, 0.3), (0.95, 0.85, 0.6), 1.2),
    "water": ((0.0, 0.25, 0.4), (0.3, 0.7, 0.8), 1.4),
    "clouds": ((0.45, 0.6, 0.9), (0.95, 0.95, 1.0), 1.8),
    "stone": ((0.25, 0.25, 0.27), (0.7, 0.7, 0.68), 1.3),
}
SHAPES = {  # signed distance, negative inside, for unit radius
    "circle": lambda x, y: torch.hypot(x, y) - 1,
    "square": lambda x, y: torch.maximum(x.abs(), y.abs()) - 0.85,
    "triangle": lambda x, y: torch.maximum(0.87 * x.abs() - 0.5 * y, y) - 0.6,
    "ring": lambda x, y: (torch.hypot(x, y) - 0.8).abs() - 0.27,
    "cross": lambda x, y: torch.maximum(torch.minimum(x.abs(), y.abs()) - 0.33, torch.maximum(x.abs(), y.abs()) - 1),
}
RADII = {"small": (0.26, 0.36), "large": (0.48, 0.62)}


def draw_ground(ground: str) -> torch.Tensor:
    dark, light, slope = GROUNDS[ground]
    freq = torch.hypot(torch.fft.fftfreq(SIZE)[:, None], torch.fft.rfftfreq(SIZE)[None]).clamp(min=1 / SIZE)
    noise = torch.fft.irfft2(torch.fft.rfft2(torch.randn(SIZE, SIZE)) * freq**-slope * torch.exp(-((freq / 0.2) ** 2)))
    mix = torch.sigmoid(1.3 * (noise - noise.mean()) / noise.std())
    return torch.lerp(torch.tensor(dark)[:, None, None], torch.tensor(light)[:, None, None], mix)


def draw_shape(ground: torch.Tensor, shape: str, colour: str, radius: float, at_x: float, at_y: float) -> torch.Tensor:
    """Return an image in [-1, 1]. Its sides run from -1 to 1 too."""
    axis = torch.linspace(-1, 1, SIZE)
    x, y = (axis[None] - at_x) / radius, (axis[:, None] - at_y) / radius
    image = ground * (1 - 0.45 * torch.sigmoid(-9 * SHAPES[shape](x - 0.15, y - 0.15)))  # shadow
    paint = torch.tensor(COLOURS[colour])[:, None, None] * (0.92 - 0.08 * (x + y)).clamp(0.6, 1.1)
    image = torch.lerp(image, paint, torch.sigmoid(-SHAPES[shape](x, y) * radius * SIZE))
    return image.clamp(0, 1) * 2 - 1


def draw_scene() -> tuple[torch.Tensor, str]:
    """Return one image and its caption."""
    size, colour, shape, ground = (random.choice(list(d)) for d in (RADII, COLOURS, SHAPES, GROUNDS))
    radius = random.uniform(*RADII[size])
    place = (random.uniform(radius - 0.95, 0.95 - radius) for _ in range(2))
    return draw_shape(draw_ground(ground), shape, colour, radius, *place), f"a {size} {colour} {shape} on {ground}"


def draw_batch(count: int) -> tuple[torch.Tensor, list[str]]:
    images, captions = zip(*(draw_scene() for _ in range(count)), strict=True)
    return torch.stack(images), list(captions)


def build_text_side() -> tuple[PreTrainedTokenizerFast, CLIPTextModel, T5EncoderModel]:
    """Build a word-level tokenizer and two frozen random encoders: enough for a vocabulary of 25 words."""
    words = ["<pad>", "<unk>", "a", "on", *RADII, *COLOURS, *SHAPES, *GROUNDS, "</s>"]
    end = len(words) - 1
    core = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<unk>"))
    core.normalizer, core.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", end)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", unk_token="<unk>", eos_token="</s>", model_max_length=TEXT_LEN
    )
    clip = CLIPTextModel(CLIPTextConfig(
        vocab_size=len(words), hidden_size=TEXT_DIM, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2,
        max_position_embeddings=TEXT_LEN, pad_token_id=0, bos_token_id=0, eos_token_id=end, initializer_factor=3.0,
    ))  # fmt: skip
    t5 = T5EncoderModel(T5Config(vocab_size=len(words), d_model=TEXT_DIM, d_kv=16, d_ff=64, num_layers=1, num_heads=2))
    return tokenizer, clip.eval(), t5.eval()


def optimise(model: torch.nn.Module, loss_fn, minutes: float, lr: float) -> None:
    """Muon on inner matrices, AdamW on the rest, with the rate decaying over a wall-clock budget."""
    inner = [p for p in model.parameters() if p.ndim > 1 and min(p.shape[:2]) > 8]
    rest = [p for p in model.parameters() if p.ndim == 1 or min(p.shape[:2]) <= 8]
    adam = torch.optim.AdamW(rest, lr=lr, betas=(0.9, 0.95), weight_decay=0)
    momenta = [torch.zeros_like(p) for p in inner]
    start, step, recent = time.monotonic(), 0, []
    while (done := (time.monotonic() - start) / (60 * minutes)) < 1:
        step += 1
        rate = lr * min(step / 30, 1, (1 - done) / 0.6 + 0.01)
        loss = loss_fn()
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.param_groups[0]["lr"] = rate
        adam.step()
        with torch.no_grad():
            for p, momentum in zip(inner, momenta, strict=True):
                if p.grad is not None:
                    update = orthogonalise(p.grad.lerp(momentum.lerp_(p.grad, 0.07), 0.93).flatten(1))
                    p.sub_(update.view(p.shape), alpha=rate * 0.2 * max(update.shape) ** 0.5)
        recent.append(loss.item())
        if step % 100 == 0:
            print(f"step {step} done {done:.2f} loss {sum(recent[-100:]) / 100:.4f}", flush=True)


def orthogonalise(matrix: torch.Tensor) -> torch.Tensor:
    """Muon's Newton-Schulz step (Jordan et al., 2024) in float32: torch's uses bfloat16, which many CPUs emulate."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return (x.T if tall else x).contiguous()


def train_vae(minutes: float) -> AutoencoderKL:
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3, up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=(16, 24, 32), layers_per_block=1, latent_channels=LATENT_CHANNELS, norm_num_groups=1,
        sample_size=SIZE, mid_block_add_attention=False, use_quant_conv=False, use_post_quant_conv=False,
    )  # fmt: skip

    def loss() -> torch.Tensor:
        images, _ = draw_batch(6)
        posterior = vae.encode(images).latent_dist
        return F.l1_loss(vae.decode(posterior.sample()).sample, images) + 2e-6 * posterior.kl().mean()

    optimise(vae, loss, minutes, lr=3e-3)
    with torch.no_grad():
        sample = vae.encode(draw_batch(256)[0]).latent_dist.mean
    vae.register_to_config(shift_factor=sample.mean().item(), scaling_factor=1 / sample.std().item())
    return vae.eval()


@torch.no_grad()
def encode_scenes(vae: AutoencoderKL, count: int) -> tuple[torch.Tensor, list[str]]:
    latents, captions = [], []
    for _ in range(count // 50):
        images, texts = draw_batch(50)
        latents.append((vae.encode(images).latent_dist.mean - vae.config.shift_factor) * vae.config.scaling_factor)
        captions += texts
    return torch.cat(latents), captions


def train_denoiser(pipe: FluxPipeline, latents: torch.Tensor, captions: list[str], minutes: float) -> None:
    side = latents.shape[-1]
    latents = pipe._pack_latents(latents, len(latents), LATENT_CHANNELS, side, side)
    image_ids = pipe._prepare_latent_image_ids(1, side // 2, side // 2, "cpu", torch.float32)
    prompts = ["", *sorted(set(captions))]
    labels = torch.tensor([prompts.index(c) for c in captions])
    with torch.no_grad():
        text, pooled, text_ids = pipe.encode_prompt(prompts, None, max_sequence_length=TEXT_LEN)
    for name, p in pipe.transformer.named_parameters():  # every block starts as the identity
        if ("norm" in name and ".linear." in name) or name.startswith("proj_out"):
            torch.nn.init.zeros_(p)
    model = copy.deepcopy(pipe.transformer).train()
    model.compile_repeated_blocks()

    def loss(batch: int = 24) -> torch.Tensor:
        pick = torch.randint(len(latents), (batch,))
        label = labels[pick] * (torch.rand(batch) > 0.1)  # the empty prompt, for CFG
        clean, noise = latents[pick], torch.randn_like(latents[pick])
        t = torch.sigmoid(1.3 * torch.randn(batch) + 0.5)
        velocity = model(torch.lerp(clean, noise, t[:, None, None]), text[label], pooled[label], t, image_ids, text_ids)
        return F.mse_loss(velocity.sample, noise - clean)

    loss().backward()  # compile outside the budget
    optimise(model, loss, minutes, lr=2.5e-3)
    pipe.transformer.load_state_dict(model.state_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--vae-minutes", type=float, default=7)
    parser.add_argument("--minutes", type=float, default=35)
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    vae = train_vae(args.vae_minutes)
    vae.save_pretrained(args.out / "vae")
    tokenizer, clip, t5 = build_text_side()
    transformer = FluxTransformer2DModel(
        in_channels=4 * LATENT_CHANNELS, num_layers=4, num_single_layers=12, attention_head_dim=32,
        num_attention_heads=3, joint_attention_dim=TEXT_DIM, pooled_projection_dim=TEXT_DIM, axes_dims_rope=(4, 14, 14),
    )  # fmt: skip
    pipe = FluxPipeline(FlowMatchEulerDiscreteScheduler(shift=3.0), vae, clip, tokenizer, t5, tokenizer, transformer)
    train_denoiser(pipe, *encode_scenes(vae, 16_000), args.minutes)
    pipe.to(torch.float16).save_pretrained(args.out)


if __name__ == "__main__":
    main()
