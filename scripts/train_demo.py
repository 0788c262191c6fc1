"""Make the demo: train scenes-flux's denoiser further, within a wall-clock budget, and score its shapes.

    python scripts/train_demo.py benchmarks/scenes-flux OUT --seconds 150

OUT is a copy of the first pipeline with a new transformer. The contact sheets OUT-before.png and OUT-after.png
go beside it. The VAE is left alone: it already reconstructs scenes at about 38 dB.
"""

# ruff: noqa: E402
import time

START = time.monotonic()  # the imports count against the budget

import argparse
import itertools
import random
import shutil
import traceback
from collections import deque
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import FluxPipeline, FluxTransformer2DModel
from PIL import Image
from safetensors.torch import save as serialise
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from train_scenes import COLOURS, GROUNDS, LATENT_CHANNELS, RADII, SHAPES, SIZE, TEXT_LEN, draw_batch

SCENES = list(itertools.product(RADII, COLOURS, SHAPES, GROUNDS))
PROMPTS = ["a {} {} {} on {}".format(*scene) for scene in SCENES]
KINDS = list(itertools.product(SHAPES, RADII))  # the rows of a contact sheet
MIN_IOU = 0.85


def say(message: str) -> None:
    print(f"[{time.monotonic() - START:5.1f} s] {message}", flush=True)


def draw_scenes(labels: Tensor, noise: Tensor, uniform: Tensor) -> Tensor:
    """`draw_scene` for a batch of indices into SCENES, from normal (n, SIZE, SIZE) and uniform (n, 3) numbers."""
    device = labels.device
    table = [[*RADII[r], *COLOURS[c], *GROUNDS[g][0], *GROUNDS[g][1], GROUNDS[g][2]] for r, c, _, g in SCENES]
    rows = torch.tensor(table, device=device)[labels, :, None, None]
    low, high, colour, dark, light, slope = rows.split([1, 1, 3, 3, 3, 1], 1)
    shape = torch.tensor([list(SHAPES).index(scene[2]) for scene in SCENES], device=device)[labels, None, None, None]

    def distance(x: Tensor, y: Tensor) -> Tensor:
        return sum(outline(x, y) * (shape == i) for i, outline in enumerate(SHAPES.values()))

    freq = torch.hypot(torch.fft.fftfreq(SIZE)[:, None], torch.fft.rfftfreq(SIZE)).clamp(min=1 / SIZE).to(device)
    noise = torch.fft.irfft2(torch.fft.rfft2(noise[:, None]) * (freq**-slope * torch.exp(-((freq / 0.2) ** 2))))
    std, mean = torch.std_mean(noise, (2, 3), keepdim=True)
    image = dark + (light - dark) * torch.sigmoid(1.3 * (noise - mean) / std)
    scale, across, down = uniform[:, :, None, None].split(1, 1)
    radius = low + (high - low) * scale
    axis = torch.linspace(-1, 1, SIZE, device=device)
    x = (axis - (2 * across - 1) * (0.95 - radius)) / radius
    y = (axis[:, None] - (2 * down - 1) * (0.95 - radius)) / radius
    image = image * (1 - 0.45 * torch.sigmoid(-9 * distance(x - 0.15, y - 0.15)))
    paint = colour * (0.92 - 0.08 * (x + y)).clamp(0.6, 1.1)
    image = image + (paint - image) * torch.sigmoid(-distance(x, y) * radius * SIZE)
    return image.clamp(0, 1) * 2 - 1


@torch.no_grad()
def encode_scenes(pipe: FluxPipeline, batch: int, seconds: float) -> tuple[Tensor, Tensor]:
    """Packed latents and labels of up to 256 batches of fresh scenes, as many as fit in the time."""
    device, config, latents, labels, end = pipe.device, pipe.vae.config, [], [], None
    while end is None or (len(latents) < 256 and time.monotonic() < end):
        label = torch.randint(len(SCENES), (batch,), device=device)
        images = draw_scenes(label, torch.randn(batch, SIZE, SIZE, device=device), torch.rand(batch, 3, device=device))
        latent = (pipe.vae.encode(images).latent_dist.mean - config.shift_factor) * config.scaling_factor
        latents.append(pipe._pack_latents(latent.contiguous(), batch, LATENT_CHANNELS, *latent.shape[2:]))
        labels.append(label)
        end = end or time.monotonic() + seconds  # the first batch mostly loads libraries
    return torch.cat(latents), torch.cat(labels)


def paint_mask(images: Tensor, scenes: list[tuple[str, ...]]) -> Tensor:
    """The pixels of images in [0, 1] that are nearer to a shade of the named colour than to one of the ground."""
    colour = torch.tensor([COLOURS[scene[1]] for scene in scenes])[:, None]
    dark, light = torch.tensor([GROUNDS[scene[3]][:2] for scene in scenes]).split(1, 1)
    tones = dark + (light - dark) * torch.linspace(0, 1, 12)[:, None]
    ground = torch.cat([tones * shadow for shadow in (0.6, 0.8, 1.0)], 1)
    paint = (colour * torch.linspace(0.78, 1.1, 9)[:, None]).clamp(max=1)
    pixels = images.flatten(2).mT.contiguous()
    to_paint, to_ground = (torch.cdist(pixels, palette.to(images.device)).amin(2) for palette in (paint, ground))
    return (to_paint < to_ground).view(-1, SIZE, SIZE).float()


def overlaps(masks: Tensor) -> Tensor:
    """Each mask's best IoU with each true shape, over radii and half-pixel positions: (masks, shapes)."""
    axis = torch.linspace(-1, 1, SIZE, device=masks.device)
    radius = torch.linspace(0.22, 0.68, 32, device=masks.device)[:, None, None]
    grids = [(axis + dx, axis[:, None] + dy) for dx, dy in itertools.product((0, 1 / SIZE), repeat=2)]
    templates = torch.stack([torch.cat([f(x / radius, y / radius) < 0 for x, y in grids]) for f in SHAPES.values()])
    spectra, areas = torch.fft.rfft2(templates.float()).conj().resolve_conj(), templates.sum((2, 3))
    best = []
    for mask in masks:
        shared = torch.fft.irfft2(torch.fft.rfft2(mask) * spectra).amax((2, 3))
        best.append((shared / (mask.sum() + areas - shared)).amax(1))
    return torch.stack(best).cpu()


def score(title: str, images: Tensor, scenes: list[tuple[str, ...]]) -> None:
    """A shape is right when its own template fits best, and fits to MIN_IOU."""
    ious = overlaps(paint_mask(images, scenes))
    asked = torch.tensor([list(SHAPES).index(scene[2]) for scene in scenes])
    own, nearest = ious.gather(1, asked[:, None])[:, 0], ious.argmax(1) == asked
    right = nearest & (own >= MIN_IOU)
    each = ", ".join(f"{name} {right[asked == i].sum()}/{(asked == i).sum()}" for i, name in enumerate(SHAPES))
    say(
        f"{title}: {right.float().mean():.1%} right ({each}); "
        f"own template fits best {nearest.float().mean():.1%}; mean IoU {own.mean():.3f}"
    )


@torch.no_grad()
def score_true_scenes(pipe: FluxPipeline, count: int) -> None:
    """The check's ceiling: scenes from the original drawing code, and the same through the VAE."""
    images, captions = draw_batch(count)
    images, scenes = images.to(pipe.device), [SCENES[PROMPTS.index(caption)] for caption in captions]
    score("true scenes", images / 2 + 0.5, scenes)
    decoded = pipe.vae.decode(pipe.vae.encode(images).latent_dist.mean).sample
    score("true scenes through the VAE", decoded.clamp(-1, 1) / 2 + 0.5, scenes)


def evaluate(pipe: FluxPipeline, title: str, columns: int, out: Path) -> None:
    """Score the standard call on `columns` images of every shape and size; 40 columns cover every prompt."""
    colours, grounds = list(COLOURS), list(GROUNDS)
    scenes = [
        (size, colours[(column + row) % len(colours)], shape, grounds[(column + row) % len(grounds)])
        for column in range(columns)
        for row, (shape, size) in enumerate(KINDS)
    ]
    images = pipe(
        [PROMPTS[SCENES.index(scene)] for scene in scenes], negative_prompt=[""] * len(scenes), true_cfg_scale=3.0,
        height=SIZE, width=SIZE, max_sequence_length=TEXT_LEN, num_inference_steps=50, output_type="pt",
        generator=[torch.Generator().manual_seed(seed) for seed in range(len(scenes))],
    ).images  # fmt: skip
    grid = images.unflatten(0, (columns, -1))[:12].permute(1, 3, 0, 4, 2).reshape(len(KINDS) * SIZE, -1, 3)
    sheet = Image.fromarray((grid * 255).round().byte().cpu().numpy())
    sheet.resize((2 * sheet.width, 2 * sheet.height), Image.NEAREST).save(f"{out}-{title}.png", compress_level=1)
    score(title, images, scenes)


def load(path: Path, device: torch.device) -> FluxPipeline:
    pipe = FluxPipeline.from_pretrained(path, dtype=torch.float32).to(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


class Denoiser:
    """The transformer's forward over one flat weight vector, so that a cast or an update is a few kernels.

    It also keeps the timestep in float32. The stock forward rounds it to the activations' type, and a model trained
    in bfloat16 would then never see most of the timesteps that it is called with.
    """

    def __init__(self, model: FluxTransformer2DModel, ids: Tensor) -> None:
        self.model, self.heads = model, model.config.num_attention_heads
        # Vectors first, then matrices, those of one shape side by side.
        named = sorted(model.state_dict().items(), key=lambda item: (item[1].ndim, *item[1].shape))
        self.shapes = {name: weight.shape for name, weight in named}
        self.flat = torch.cat([weight.flatten() for _, weight in named])
        self.cos, self.sin = (part[:, None, None] for part in model.pos_embed(ids))
        quarter_turn = torch.tensor([[0.0, 1.0], [-1.0, 0.0]])
        self.turn = torch.block_diag(*[quarter_turn] * (model.config.attention_head_dim // 2)).to(ids.device)

    def weights(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([shape.numel() for shape in self.shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def __call__(self, flat: Tensor, latents: Tensor, text: Tensor, pooled: Tensor, t: Tensor) -> Tensor:
        w = self.weights(flat)
        latents, text, pooled, cos, sin, turn, waves = (
            x.to(flat.dtype)
            for x in (
                latents,
                text,
                pooled,
                self.cos,
                self.sin,
                self.turn,
                self.model.time_text_embed.time_proj(1000 * t),
            )
        )

        def linear(x: Tensor, *names: str) -> Tensor:
            weight, bias = ([w[f"{name}.{part}"] for name in names] for part in ("weight", "bias"))
            return F.linear(x, torch.cat(weight), torch.cat(bias)) if names[1:] else F.linear(x, *weight, *bias)

        def embed(x: Tensor, name: str) -> Tensor:
            return linear(F.silu(linear(x, f"time_text_embed.{name}.linear_1")), f"time_text_embed.{name}.linear_2")

        def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
            return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)

        def project(x: Tensor, at: str, to: str, norm: str) -> tuple[Tensor, Tensor]:
            """Normalised queries and keys in one tensor, and values."""
            qk = linear(x, at + to.format("q"), at + to.format("k")).unflatten(2, (2, self.heads, -1))
            gain = torch.stack([w[f"{at}{norm}_{name}.weight"] for name in "qk"])[:, None]
            qk = qk * ((qk * qk).mean(-1, keepdim=True) + 1e-6).rsqrt() * gain
            return qk, linear(x, at + to.format("v")).unflatten(2, (self.heads, -1))

        def attend(qk: Tensor, v: Tensor) -> Tensor:
            q, k = torch.addcmul(qk * cos, qk @ turn, sin).unbind(2)
            return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2).flatten(2)

        def finish(x: Tensor, attended: Tensor, mod: tuple[Tensor, ...], out: str, ff: str) -> Tensor:
            x = torch.addcmul(x, mod[2], linear(attended.contiguous(), out))
            hidden = F.gelu(linear(modulate(x, *mod[3:5]), f"{ff}.net.0.proj"), approximate="tanh")
            return torch.addcmul(x, mod[5], linear(hidden, f"{ff}.net.2"))

        condition = F.silu(embed(waves, "timestep_embedder") + embed(pooled, "text_embedder"))[:, None]
        x, text = linear(latents, "x_embedder"), linear(text, "context_embedder")
        for i in range(self.model.config.num_layers):
            at = f"transformer_blocks.{i}."
            mod = linear(condition, at + "norm1.linear", at + "norm1_context.linear").chunk(12, 2)
            of_text = project(modulate(text, *mod[6:8]), at, "attn.add_{}_proj", "attn.norm_added")
            of_image = project(modulate(x, *mod[:2]), at, "attn.to_{}", "attn.norm")
            joined = (torch.cat(pair, 1) for pair in zip(of_text, of_image, strict=True))
            to_text, to_image = attend(*joined).split([TEXT_LEN, x.shape[1]], 1)
            x = finish(x, to_image, mod[:6], at + "attn.to_out.0", at + "ff")
            text = finish(text, to_text, mod[6:], at + "attn.to_add_out", at + "ff_context")
        x = torch.cat([text, x], 1)
        for i in range(self.model.config.num_single_layers):
            at = f"single_transformer_blocks.{i}."
            shift, scale, gate = linear(condition, at + "norm.linear").chunk(3, 2)
            normed = modulate(x, shift, scale)
            attended = attend(*project(normed, at, "attn.to_{}", "attn.norm"))
            hidden = F.gelu(linear(normed, at + "proj_mlp"), approximate="tanh")
            x = torch.addcmul(x, gate, linear(torch.cat([attended, hidden], 2), at + "proj_out"))
        scale, shift = linear(condition, "norm_out.linear").chunk(2, 2)
        return linear(modulate(x[:, TEXT_LEN:], shift, scale), "proj_out")


def orthogonalise(stack: Tensor, dtype: torch.dtype) -> Tensor:
    """Muon's Newton-Schulz step (Jordan et al., 2024) on a stack of matrices."""
    tall = stack.shape[1] > stack.shape[2]
    x = ((stack.mT if tall else stack) / (stack.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype).contiguous()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def emphasis(predicted: Tensor) -> Tensor:
    """Loss weights (n, tokens, 1), of mean one, that are high on and around what stands out in predicted latents.

    Most of the plain loss is the ground's unpredictable texture. Weights taken from the prediction depend only on the
    model's inputs, so the best prediction stays the same; the true shape's mask would bias it towards more paint.
    """
    side = int(predicted.shape[1] ** 0.5)
    tones = predicted.unflatten(2, (LATENT_CHANNELS, 4)).mean(3)
    contrast = (tones - tones.mean(1, keepdim=True)).square().sum(2).view(-1, 1, side, side)
    near = (contrast + F.avg_pool2d(contrast, 3, 1, 1)).view(len(predicted), -1, 1)
    return 0.25 + 0.75 * near / (near.mean(1, keepdim=True) + 1e-8)


class Trainer:
    """One training step on fixed buffers: Muon on matrices and Adam on vectors, with nothing read by the host."""

    def __init__(self, pipe: FluxPipeline, latents: Tensor, labels: Tensor, batch: int) -> None:
        self.device = device = pipe.device
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32  # many CPUs emulate bfloat16
        self.latents, self.labels = latents, labels
        side = int(latents.shape[1] ** 0.5)
        image_ids = pipe._prepare_latent_image_ids(1, side, side, device, torch.float32)
        with torch.no_grad():
            self.text, self.pooled, text_ids = pipe.encode_prompt(["", *PROMPTS], None, max_sequence_length=TEXT_LEN)
            self.denoiser = Denoiser(pipe.transformer, torch.cat([text_ids, image_ids]))
            inputs = latents[:2], self.text[:2], self.pooled[:2], torch.tensor([0.3, 0.9], device=device)
            stock = pipe.transformer(*inputs, image_ids, text_ids).sample
            torch.testing.assert_close(self.denoiser(self.denoiser.flat, *inputs), stock, atol=0.02, rtol=0.02)
        self.groups = [(len(list(same)), *shape) for shape, same in itertools.groupby(self.denoiser.shapes.values())]
        self.vectors = sum(shape.numel() for shape in self.denoiser.shapes.values() if len(shape) == 1)
        self.momentum = torch.zeros_like(self.denoiser.flat)
        self.variance = torch.zeros(self.vectors, device=device)
        self.rate, self.loss, self.total, self.good = (torch.zeros((), device=device) for _ in range(4))
        # A failed capture can leave the default generator unusable, so this one is private and stays out of the graph.
        self.generator = torch.Generator(device).manual_seed(1)
        self.pick = torch.zeros(batch, dtype=torch.long, device=device)
        self.noise = torch.zeros(batch, *latents.shape[1:], device=device)
        self.normal, self.uniform = torch.zeros(batch, device=device), torch.zeros(3, batch, device=device)

    def draw(self) -> None:
        self.pick.random_(len(self.latents), generator=self.generator)
        self.noise.normal_(generator=self.generator)
        self.normal.normal_(generator=self.generator)
        self.uniform.uniform_(generator=self.generator)

    def step(self) -> None:
        clean = self.latents[self.pick]
        prompt = (self.labels[self.pick] + 1) * (self.uniform[0] > 0.1)  # the empty prompt, for guidance
        # Mostly the high noise at which the shape is decided; the uniform quarter keeps both ends trained.
        t = torch.where(self.uniform[1] < 0.25, self.uniform[2], torch.sigmoid(self.normal + 1))
        flat = self.denoiser.flat.detach().to(self.dtype).requires_grad_()
        noisy = torch.lerp(clean, self.noise, t[:, None, None])
        # Not cuDNN's attention, which builds its kernels at run time.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            velocity = self.denoiser(flat, noisy, self.text[prompt], self.pooled[prompt], t)
        weight = emphasis(noisy - t[:, None, None] * velocity.detach())
        loss = (weight * (velocity - (self.noise - clean)).square()).mean()
        self.update(torch.autograd.grad(loss, flat)[0].float(), loss.detach())

    def update(self, grad: Tensor, loss: Tensor) -> None:
        norm = grad.norm()
        finite = (norm + loss).isfinite()  # otherwise the weights stay as they are
        grad = (grad / norm.clamp(min=1)).masked_fill(~finite, 0)
        self.loss.copy_(loss)
        self.total += loss.masked_fill(~finite, 0)
        self.good += finite
        self.momentum.lerp_(grad, 0.05)
        self.variance.lerp_(grad[: self.vectors].square(), 0.02)
        change = grad.lerp(self.momentum, 0.95)
        change[: self.vectors].div_(2 * self.variance.sqrt() + 1e-10)
        for part, shape in zip(change.split([torch.Size(s).numel() for s in self.groups]), self.groups, strict=True):
            if len(shape) == 3:
                stack = part.view(shape)
                stack.copy_(orthogonalise(stack, self.dtype)).mul_(0.2 * max(shape[1:]) ** 0.5)
        change[self.vectors :].add_(self.denoiser.flat[self.vectors :], alpha=0.03)  # weight decay
        self.denoiser.flat.sub_(change * (self.rate * finite))


def capture(trainer: Trainer) -> Callable[[], None]:
    """The step as a CUDA graph, or the eager step if that fails. The rate is still zero, so no weight moves."""
    if trainer.device.type != "cuda":
        say("no CUDA device: training eagerly")
        return trainer.step
    trainer.draw()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):  # also restores the stream, which a failed capture does not
            for _ in range(3):
                trainer.step()
            expected = trainer.loss.item()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                trainer.step()
        trainer.loss.zero_()
        graph.replay()
        torch.testing.assert_close(trainer.loss.item(), expected, atol=0, rtol=0.02)
    except Exception:
        traceback.print_exc()
        say("CUDA GRAPH CAPTURE FAILED: training eagerly")
        return trainer.step
    say("captured the step in a CUDA graph")
    return graph.replay


def train(trainer: Trainer, end: float, lr: float) -> None:
    """Warm up, hold, and decay to zero at the time `end`."""
    step, pending = capture(trainer), deque()
    start = reported = time.monotonic()
    if start >= end:
        raise SystemExit("Set-up left no time to train: raise --seconds.")
    trainer.total.zero_()
    trainer.good.zero_()
    steps = logged = 0
    while (now := time.monotonic()) < end:
        done = (now - start) / (end - start)
        steps += 1
        trainer.rate.fill_(lr * min(steps / 100, 1, (1 - done) / 0.7))
        trainer.draw()
        step()
        if trainer.device.type == "cuda":  # stay a few steps ahead: the GPU never idles, and the clock stays true
            pending.append(torch.cuda.current_stream().record_event())
            if len(pending) > 3:
                pending.popleft().synchronize()
        if now > reported + (end - start) / 12:
            good = trainer.good.item()
            say(f"step {steps}: loss {trainer.total.item() / max(good - logged, 1):.4f}, {steps - good:.0f} skipped")
            trainer.total.zero_()
            reported, logged = now, good
    good = int(trainer.good.item())
    say(f"trained {good} steps of {len(trainer.pick)} scenes; skipped {steps - good} that were not finite")


def save(denoiser: Denoiser, source: Path, out: Path) -> None:
    """Copy the other files as they are, so that they do not depend on the libraries' versions here."""
    weights = {name: weight.half().cpu() for name, weight in denoiser.weights(denoiser.flat).items()}
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise SystemExit("The trained weights are not finite in float16: lower --lr.")
    shutil.copytree(source, out, dirs_exist_ok=True, copy_function=shutil.copyfile)
    (out / "transformer" / "diffusion_pytorch_model.safetensors").write_bytes(serialise(weights, {"format": "pt"}))
    say(f"saved {out}: {sum(file.stat().st_size for file in out.rglob('*') if file.is_file()) / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, required=True, help="for the whole run, set-up and scoring included")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cuda", "cpu"])
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--columns", type=int, default=40, help="images scored for each shape and size")
    args = parser.parse_args()
    source, out, device = args.source.resolve(), args.out.resolve(), torch.device(args.device)
    if not (source / "model_index.json").is_file():
        parser.error(f"{source} holds no pipeline")
    if out.is_relative_to(source):
        parser.error("OUT must lie outside SOURCE")
    if min(args.seconds, args.batch, args.lr, args.columns) <= 0:
        parser.error("--seconds, --batch, --lr and --columns must be positive")
    out.mkdir(parents=True, exist_ok=True)
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(min(torch.get_num_threads(), 4))  # the host's tensors are tiny

    pipe = load(source, device)
    say(f"loaded on {device}")
    scoring = 5.0
    try:
        score_true_scenes(pipe, args.columns * len(KINDS))
        began = time.monotonic()
        evaluate(pipe, "before", args.columns, out)
        scoring = time.monotonic() - began
    except Exception:
        traceback.print_exc()
        say("SCORING FAILED: training all the same")
    latents, labels = encode_scenes(pipe, 4 * args.batch, 0.02 * args.seconds)
    say(f"encoded {len(latents)} scenes")
    trainer = Trainer(pipe, latents, labels, args.batch)
    train(trainer, START + args.seconds - scoring - 2, args.lr)
    save(trainer.denoiser, source, out)
    evaluate(load(out, device), "after", args.columns, out)


if __name__ == "__main__":
    main()
