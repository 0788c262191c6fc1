"""Train a small text-to-video flow model on drawn, moving scenes and save it as a stock WanPipeline.

    python benchmarks/train_clips.py OUT_DIR [--device cuda] [--seconds 115]

Random weights say nothing about what skipping does to a video, so fidelity is measured on this. It makes 9 frames of
32 x 32 pixels from prompts such as "a red circle moving left on grass". OUT_DIR/samples.png shows a few clips.
"""

import argparse
import itertools
import time
from collections import defaultdict
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch.nn import functional
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

SIZE, FRAMES, TEXT_LENGTH, TEXT_WIDTH, CHANNELS = 32, 9, 8, 64, 12
COLOURS = dict(
    red=(0.9, 0.1, 0.1),
    yellow=(1.0, 0.9, 0.1),
    blue=(0.1, 0.2, 0.95),
    white=(0.97, 0.97, 0.97),
    black=(0.05, 0.05, 0.05),
    purple=(0.6, 0.1, 0.8),
)
SHAPES = dict(  # signed distance, negative inside, for unit radius
    circle=lambda x, y: torch.hypot(x, y) - 1,
    square=lambda x, y: torch.maximum(x.abs(), y.abs()) - 0.85,
    triangle=lambda x, y: torch.maximum(0.87 * x.abs() - 0.5 * y, y) - 0.6,
)
WAYS = dict(left=(-1.0, 0.0), right=(1.0, 0.0), up=(0.0, -1.0), down=(0.0, 1.0))
GROUNDS = dict(  # a dark tone and a light one
    grass=((0.05, 0.3, 0.05), (0.45, 0.75, 0.25)),
    sand=((0.65, 0.5, 0.3), (0.95, 0.85, 0.6)),
    water=((0.0, 0.25, 0.4), (0.3, 0.7, 0.8)),
    stone=((0.25, 0.25, 0.27), (0.7, 0.7, 0.68)),
)
TABLES = COLOURS, SHAPES, WAYS, GROUNDS
PROMPTS = ["a {} {} moving {} on {}".format(*words) for words in itertools.product(*TABLES)]


def draw(count, device):
    """Return clips in [-1, 1], as (clip, colour, frame, row, column), and the index of each one's prompt."""

    def uniform(low, high):
        return low + (high - low) * torch.rand(count, 1, 1, 1, device=device)

    def look_up(table, index):
        return torch.tensor(list(table.values()), device=device)[index][..., None, None, None]

    colour, shape, way, ground = (torch.randint(len(table), (count,), device=device) for table in TABLES)
    label = ((colour * len(SHAPES) + shape) * len(WAYS) + way) * len(GROUNDS) + ground
    moment = torch.linspace(-1, 1, FRAMES, device=device)[:, None, None]
    axis = torch.linspace(-1, 1, SIZE, device=device)

    # The ground is a sum of a few long waves, and drifts.
    across, down = axis + uniform(-0.15, 0.15) * moment, axis[:, None] + uniform(-0.15, 0.15) * moment
    field = sum(torch.sin(uniform(-k, k) * across + uniform(-k, k) * down + uniform(0, 6.3)) for k in (3, 4, 6, 8, 10))
    dark, light = look_up(GROUNDS, ground).unbind(1)
    clips = dark + (light - dark) * torch.sigmoid(0.8 * field)[:, None]

    right, below = look_up(WAYS, way).unbind(1)
    radius, travel = uniform(0.36, 0.52), uniform(0.25, 0.45) * moment
    x = (axis - uniform(-0.45, 0.45) * (1 - 0.6 * right.abs()) - right * travel) / radius
    y = (axis[:, None] - uniform(-0.45, 0.45) * (1 - 0.6 * below.abs()) - below * travel) / radius
    distance = sum((shape == n)[:, None, None, None] * form(x, y) for n, form in enumerate(SHAPES.values()))
    paint = look_up(COLOURS, colour) * (0.92 - 0.08 * (x + y)).clamp(0.6, 1.1)[:, None]
    clips = clips + (paint - clips) * torch.sigmoid(-distance * radius * SIZE)[:, None]
    return clips.clamp(0, 1) * 2 - 1, label


def build():
    """Build the untrained pipeline. Its text encoder stays random, which is enough for a vocabulary of 20 words."""
    words = ["<pad>", "<unk>", "</s>", "a", "moving", "on", *itertools.chain(*TABLES)]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="<unk>"))
    core.normalizer, core.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    marks = dict(pad_token="<pad>", unk_token="<unk>", eos_token="</s>")
    text = UMT5Config(vocab_size=len(words), d_model=TEXT_WIDTH, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    vae = AutoencoderKLWan(
        base_dim=24,
        z_dim=CHANNELS,
        dim_mult=[1, 2, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        scale_factor_spatial=4,
        is_residual=True,  # as in Wan 2.2: the shortcuts across scales make it learn much sooner
    )
    transformer = WanTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=32,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_dim=TEXT_WIDTH,
        freq_dim=64,
        ffn_dim=384,
        num_layers=10,
        rope_max_seq_len=64,
    )
    for name, weight in [*vae.named_parameters(), *transformer.named_parameters()]:
        if any(last in name for last in (".conv2.", ".proj.", ".to_out.", "ffn.net.2", "proj_out")):
            weight.data.mul_(0.1)  # every block starts near the identity
    vae.quant_conv.bias.data[CHANNELS:] = -7  # a narrow posterior, or its noise drowns the first steps
    return WanPipeline(
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=TEXT_LENGTH, **marks),
        text_encoder=UMT5EncoderModel(text).eval(),
        vae=vae,
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
        transformer=transformer,
    )


def orthogonalise(matrices):
    """Muon's Newton-Schulz iteration (Jordan et al., 2024), on a stack of matrices at once."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices) / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(4):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).contiguous()


def optimise(model, measure, until, peak):
    """Muon on matrices and Adam on the rest, with a rate that falls to nothing when the clock reads `until`."""
    stacks, rest = defaultdict(list), []  # matrices of one shape move together, since launches are the cost
    for weight in model.parameters():
        (stacks[weight.shape] if weight.ndim > 1 and min(weight.shape[:2]) > 8 else rest).append(weight)
    momenta = {shape: group[0].new_zeros(len(group), *shape) for shape, group in stacks.items()}
    adam = torch.optim.Adam(rest, betas=(0.9, 0.95))
    start = time.monotonic()
    for step in itertools.count(1):
        left = max(until - time.monotonic(), 0) / max(until - start, 1e-3)
        rate = adam.param_groups[0]["lr"] = peak * min(step / 20, 1, left / 0.6 + 0.01)
        model.zero_grad()
        loss = measure()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        with torch.no_grad():
            for shape, group in stacks.items():
                grads = torch.stack([weight.grad for weight in group])
                update = orthogonalise(grads.lerp(momenta[shape].lerp_(grads, 0.1), 0.9).flatten(2))
                size = rate * 0.2 * max(update.shape[1:]) ** 0.5
                torch._foreach_add_(group, update.view(grads.shape).unbind(), alpha=-size)
        if step % 100 == 0 or not left:
            print(f"{type(model).__name__}: step {step}, loss {loss.item():.4f}", flush=True)
        if not left:
            return


def train_vae(vae, batch, until):
    def measure():
        clips, _ = draw(batch, vae.device)
        posterior = vae.encode(clips).latent_dist
        spread = (posterior.mean**2 + posterior.var - posterior.logvar).mean()
        return functional.l1_loss(vae.decode(posterior.sample()).sample, clips) + 3e-4 * spread

    optimise(vae, measure, until, peak=3.5e-3)


@torch.no_grad()
def encode(vae, batch, until):
    """Encode as many clips as there is time for, and return latents of unit variance and their labels."""
    pieces = []
    while not pieces or (time.monotonic() < until and len(pieces) < 200):
        clips, label = draw(batch, vae.device)
        pieces.append((vae.encode(clips).latent_dist.mean.clone(), label))
    latents, labels = map(torch.cat, zip(*pieces, strict=True))
    std, mean = torch.std_mean(latents, dim=(0, 2, 3, 4), keepdim=True)
    vae.register_to_config(latents_mean=mean.flatten().tolist(), latents_std=std.flatten().tolist())
    print(f"{len(latents)} clips encoded", flush=True)
    return (latents - mean) / std, labels


def train_denoiser(model, latents, labels, texts, batch, until):
    def measure():
        pick = torch.randint(len(latents), (batch,), device=latents.device)
        label = (labels[pick] + 1) * (torch.rand(batch, device=latents.device) > 0.1)  # 0 is the empty prompt
        clean = latents[pick]
        noise, t = torch.randn_like(clean), torch.sigmoid(1.3 * torch.randn(batch, device=latents.device) + 0.5)
        noisy = torch.lerp(clean, noise, t[:, None, None, None, None])
        return functional.mse_loss(model(noisy, 1000 * t, texts[label]).sample, noise - clean)

    optimise(model, measure, until, peak=3e-3)


def contact_sheet(pipe, path, steps):
    """Draw a row for each of eight clips, and a column for each frame."""
    call = dict(height=SIZE, width=SIZE, num_frames=FRAMES, max_sequence_length=TEXT_LENGTH, guidance_scale=3.0)
    prompts = PROMPTS[::37]
    print("\n".join(prompts))
    clips = pipe(prompts, num_inference_steps=steps, output_type="pt", **call).frames
    sheet = clips.permute(0, 3, 1, 4, 2).reshape(len(prompts) * SIZE, FRAMES * SIZE, 3)
    Image.fromarray((sheet * 255).byte().cpu().numpy()).save(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=115, help="wall clock for all the training")
    args = parser.parse_args()
    start, batch = time.monotonic(), 2 if args.device == "cpu" else 32
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    pipe = build().to(args.device)
    with torch.no_grad():
        texts, _ = pipe.encode_prompt(["", *PROMPTS], None, False, max_sequence_length=TEXT_LENGTH)
    train_vae(pipe.vae, batch, start + 0.45 * args.seconds)
    latents, labels = encode(pipe.vae, 8 * batch, start + 0.49 * args.seconds)
    train_denoiser(pipe.transformer, latents, labels, texts, 12 * batch, start + args.seconds)
    pipe.to(torch.float16).save_pretrained(args.out)
    contact_sheet(WanPipeline.from_pretrained(args.out).to(args.device), args.out / "samples.png", steps=20)


if __name__ == "__main__":
    main()
