"""GPU tests of VRAM use: offload, sleep, and running out of memory."""

import gc
import json
from contextlib import contextmanager

import diffusers
import pytest
import torch
import transformers
from PIL import Image

from impasto import Engine, GenerationError, ModelError
from impasto.models.components import role_of
from impasto.models.memory.offload import FLAGS, LAYERWISE, Offload
from impasto.options import ModelOptions
from impasto.utils.blocks import all_blocks

import tiny
from helpers import QUICK, arrays, error_line, same
from loading import made, own_pipeline
from tiny.text import VISION
from tiny.videos import wan_dit, wan_parts

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")]

EVERYTHING = dict(dit_cpu_offload=True, text_encoder_cpu_offload=True, vae_cpu_offload=True, dit_layerwise_offload=True)
WIDTH, DEPTH = 2048, 8
BLOCK_BYTES = 4 * WIDTH**2


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


def size(modules):
    return sum(weight.nbytes for module in modules for weight in module.parameters())


@contextmanager
def vram_limit(spare):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("family", ["flux", "flux2klein", "sd3", "wan22-i2v", "ltx2", "stableaudio", "qwenimage", "sd"])
def test_offloading_everything_keeps_the_output(family, device, folder):
    with Engine.from_pretrained(folder(family), device=device) as engine:
        expected = made(engine, family)
    with Engine.from_pretrained(folder(family), device=device, **EVERYTHING) as engine:
        assert same(made(engine, family), expected)
        assert all(weight.is_cpu for part in engine._model.denoisers for weight in part.parameters())


@pytest.fixture(scope="module")
def every_role(tmp_path_factory):
    """The folder of a pipeline that has an image encoder too."""
    path, dit = tmp_path_factory.mktemp("roles"), wan_dit(12)
    diffusers.WanImageToVideoPipeline(
        transformer=type(dit).from_config(dit.config, image_dim=16, added_kv_proj_dim=tiny.WIDTH),
        image_encoder=transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**VISION)),
        image_processor=transformers.CLIPImageProcessor(size=16, crop_size=16),
        **wan_parts(),
    ).save_pretrained(path)
    return path


@pytest.mark.parametrize("flag", [*FLAGS.values(), LAYERWISE])
def test_each_flag_frees_its_component(flag, device, every_role):
    call = tiny.CALLS["wan22-i2v"] | dict(max_sequence_length=512)  # the model locates the image tokens by this length

    def load(**options):
        before = allocated()
        with Engine.from_pretrained(every_role, device=device, **options) as engine:
            taken, model = allocated() - before, engine._model
            parts = [part for name, part in model.modules.items() if FLAGS.get(role_of(name, type(part))) == flag]
            blocks = [block for denoiser in model.denoisers for block in all_blocks(denoiser)]
            output = arrays(engine.generate(seed=1, diffusers_kwargs=call))
            return taken, size(blocks if flag == LAYERWISE else parts), output

    (whole, weights, expected), (less, _, output) = load(), load(**{flag: True})
    assert same(output, expected)
    if device == "cuda":
        assert whole - less >= weights > 0


def test_blocks_that_the_cache_skips_are_not_mistaken_for_others(device):
    request = QUICK | dict(num_inference_steps=16, cache_config=dict(residual_diff_threshold=0.3, max_warmup_steps=2))
    with Engine.from_pretrained("demo", device=device) as engine:
        expected = engine.generate(**request)
    assert expected.metrics["blocks_computed"] < expected.metrics["blocks_total"]
    with Engine.from_pretrained("demo", device=device, dit_layerwise_offload=True) as engine:
        assert same(arrays(engine.generate(**request)), arrays(expected))


class Slow(torch.nn.Linear):
    """A layer that reads its weights late, so that a copy which did not wait for it would overwrite them first."""

    cycles = 0

    def forward(self, x):
        if x.is_cuda and self.cycles:
            torch.cuda._sleep(self.cycles)
        return super().forward(x)


class Chain(torch.nn.Module):
    def __init__(self, method):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(Slow(WIDTH, WIDTH) for _ in range(DEPTH)).requires_grad_(False)
        if method:
            quantization = pytest.importorskip("torchao.quantization")
            quantization.quantize_(self, getattr(quantization, method)(set_inductor_config=False))

    def forward(self, x, order):
        for index in order:
            x = x + self.blocks[index](x)
        return x


@pytest.mark.parametrize(
    "cycles",
    [
        pytest.param(0, id="slow copies"),
        pytest.param(10**7, id="slow blocks", marks=pytest.mark.real_gpu("the blocks must run behind the host")),
    ],
)
@pytest.mark.parametrize("method", [None, "Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_streaming_holds_two_blocks_and_never_synchronizes(method, cycles, device, monkeypatch):
    monkeypatch.setattr(Slow, "cycles", cycles)
    orders = [range(DEPTH), range(DEPTH), [0, 7], [0], [0], [5, 2, 2, 6], range(DEPTH)]
    chain, resident, x = Chain(method), Chain(method).to(device), torch.ones(1, WIDTH, device=device)
    Offload({"transformer": chain}, ModelOptions(model_path="any", **{LAYERWISE: True}), x.device)
    expected = [resident(x, order) for order in orders]
    blocks = 4 if method else 2.2  # quantized weights are widened for use
    with assert_no_sync(device, max_bytes=blocks * BLOCK_BYTES):
        outputs = [chain(x, order) for order in orders]
    assert all(map(torch.equal, outputs, expected))


@contextmanager
def assert_no_sync(device, max_bytes):
    if device != "cuda":
        yield
        return
    before, reserved = allocated(), torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < max_bytes
    assert torch.cuda.max_memory_reserved() - reserved < max_bytes + BLOCK_BYTES


def test_offloaded_blocks_are_pinned_outside_torchs_allocator(cuda):
    def pooled():
        return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)

    chain, before = Chain(None), pooled()
    Offload({"transformer": chain}, ModelOptions(model_path="any", **{LAYERWISE: True}), torch.device("cuda", 0))
    assert all(weight.is_pinned() for weight in chain.parameters())
    assert pooled() - before < BLOCK_BYTES


@pytest.mark.parametrize("options", [{}, dict(dit_layerwise_offload=True)])
def test_sleeping_and_closing_free_every_weight(options, device):
    with Engine.from_pretrained("demo", device=device, **options) as engine:
        before = engine.generate(**QUICK)
        weights = sum(w.nbytes for part in engine._model.modules.values() for w in part.parameters() if w.is_cuda)
        awake = allocated()
        engine.sleep()
        asleep = allocated()
        assert asleep <= awake - weights
        engine.wake_up()
        assert same(arrays(engine.generate(**QUICK)), arrays(before))
    assert allocated() <= asleep


@pytest.mark.parametrize("options", [{}, EVERYTHING])
def test_a_request_that_does_not_fit_fails_alone(options, cuda):
    with Engine.from_pretrained("demo", device="cuda", **options) as engine:
        before, baseline = engine.generate(**QUICK), allocated()
        with vram_limit(2**27):
            for _ in range(2):
                with pytest.raises(GenerationError, match="ran out of memory"):
                    engine.generate(**QUICK | dict(num_inference_steps=1, height=2048, width=2048))
            assert same(arrays(engine.generate(**QUICK)), arrays(before))
        assert allocated() <= baseline


def test_waking_on_a_full_device_fails_and_can_be_tried_again(cuda):
    with Engine.from_pretrained("demo", device="cuda") as engine:
        before = engine.generate(**QUICK)
        engine._model.denoisers[0].ballast = torch.nn.Parameter(torch.empty(2**27, device="cuda"))
        engine.sleep()
        asleep = allocated()
        with vram_limit(2**26), pytest.raises(ModelError, match="no longer fit"):
            engine.wake_up()
        assert allocated() <= asleep
        engine.wake_up()
        assert same(arrays(engine.generate(**QUICK)), arrays(before))


@pytest.fixture(scope="module")
def heavy(folder, tmp_path_factory):
    """A pipeline whose denoiser is far larger than its activations, as a real one is."""
    pipe, path = own_pipeline(folder("flux")), tmp_path_factory.mktemp("heavy")
    torch.manual_seed(0)
    sizes = dict(num_attention_heads=16, num_layers=8, num_single_layers=16)
    pipe.transformer = type(pipe.transformer).from_config(pipe.transformer.config, **sizes)
    pipe.save_pretrained(path)
    return path


def test_a_model_that_is_too_large_fits_itself_and_keeps_its_output(heavy, simulated_gpu, cli, tmp_path):
    generate = ["generate", heavy, "--seed=1", "--diffusers-kwargs", json.dumps(tiny.CALLS["flux"])]
    before = allocated()
    ample = cli(*generate, "--output-file-path=ample.png")
    assert ample.status == 0 and "Chose" not in ample.err
    simulated_gpu.capacity = allocated() + (simulated_gpu.peak - before) // 2
    tight = cli(*generate, "--output-file-path=tight.png")
    assert tight.status == 0 and tight.err.count("Chose --") == 1 and "--dit-layerwise-offload" in tight.err
    assert same([Image.open(tmp_path / "tight.png")], [Image.open(tmp_path / "ample.png")])
    assert "does not fit on cuda:0;" in error_line(cli(*generate, "--auto-offload", "false"))
    assert "as it was set to false" in error_line(cli(*generate, "--dit-layerwise-offload", "false"))


def test_a_decode_that_does_not_fit_runs_in_tiles(simulated_gpu):
    request = QUICK | dict(num_inference_steps=1, height=256, width=256)
    with Engine.from_pretrained("demo", device="cuda") as engine:
        assert not engine.generate(**request).warnings
        simulated_gpu.capacity = simulated_gpu.peak - 1
        result = engine.generate(**request)
    assert result.images[0].size == (256, 256) and "decoded in tiles" in " ".join(result.warnings)
