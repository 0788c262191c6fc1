"""The arithmetic of quantized layers against comfy-kitchen's own, and the features that must work on such layers."""

import comfy_kitchen
import diffusers
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class
from torch.nn import functional

from impasto import RequestError
from impasto.compilation.int8 import linear
from impasto.models.formats import quantized

import original_names
import tiny
from helpers import QUICK, arrays, psnr, same, stock
from loading import counting_build, load, made, own_pipeline
from weight_files import described, hadamard, write, write_quantized

WIDE = 256  # the smallest width that every 4-bit layout supports


def quantized_paths(module):
    return {path for path, layer in module.named_modules() if isinstance(layer, quantized.QuantizedLinear)}


@pytest.fixture(scope="module")
def wide_flux(folder, tmp_path_factory):
    pipe, path = own_pipeline(folder("flux")), tmp_path_factory.mktemp("wide")
    torch.manual_seed(0)
    sizes = dict(num_attention_heads=WIDE // 16, num_layers=1, num_single_layers=1)
    pipe.transformer = diffusers.FluxTransformer2DModel.from_config(pipe.transformer.config, **sizes)
    pipe.save_pretrained(path)
    return path


def by_kitchen(layout, **settings):
    return lambda weight: QuantizedTensor.from_float(weight, layout, **settings)


def calibrated(layout, **shapes):
    """Return a quantizer with random values, for a layout that needs calibration, which comfy-kitchen does not do."""

    def make(weight):
        sizes = dict(rows=len(weight), columns=weight.shape[1], groups=weight.shape[1] // 64, rank=16)
        parts = {name: (torch.rand([sizes[axis] for axis in axes]) + 1) / 200 for name, axes in shapes.items()}
        parts |= {"smooth_factor": 200 * parts["smooth_factor"]} if "smooth_factor" in parts else {}
        params = get_layout_class(layout).Params(**parts, orig_dtype=weight.dtype, orig_shape=tuple(weight.shape))
        return QuantizedTensor(torch.randint(-128, 128, (len(weight), sizes["columns"] // 2)).char(), layout, params)

    return make


GROUPS = ("groups", "rows")
FOUR_BIT = [
    ("convrot_w4a4", by_kitchen("TensorCoreConvRotW4A4Layout")),
    ("asym_w4a8_int8", by_kitchen("AsymW4A8Int8Layout")),
    ("asym_w4a8_int8", by_kitchen("AsymW4A8Int8Layout", symmetric=False, codebook=False)),
    ("w6a8_int8", by_kitchen("AsymW4A8Int8Layout", bits=6, codebook=False)),
    ("awq_w4a16", calibrated("TensorCoreAWQW4A16Layout", scale=GROUPS, zeros=GROUPS)),
    (
        "svdquant_w4a4",
        calibrated(
            "TensorCoreSVDQuantW4A4Layout",
            scale=GROUPS,
            proj_down=("columns", "rank"),
            proj_up=("rows", "rank"),
            smooth_factor=("columns",),
        ),
    ),
]


@pytest.mark.parametrize(("name", "quantize"), FOUR_BIT, ids=[name for name, _ in FOUR_BIT])
def test_the_parts_of_a_fused_4_bit_layer_compute_as_the_whole(name, quantize, wide_flux, tmp_path):
    torch.manual_seed(0)
    state, layer = original_names.FLUX(own_pipeline(wide_flux).transformer.state_dict()), "double_blocks.0.img_attn.qkv"
    whole = quantize(state[f"{layer}.weight"])
    stored = whole.state_dict(f"{layer}.weight") | {f"{layer}.comfy_quant": described(format=name)}
    with load(wide_flux, transformer_weights_path=write(tmp_path / "x.safetensors", state | stored)) as engine:
        attention, rows = engine._model.pipeline.transformer.transformer_blocks[0].attn, torch.randn(2, 5, WIDE)
        assert quantized_paths(attention) == {"to_q", "to_k", "to_v"}
        assert attention.to_q.codes.nbytes <= 0.75 * WIDE**2
        ours = torch.cat([part(rows) for part in (attention.to_q, attention.to_k, attention.to_v)], dim=-1)
        torch.testing.assert_close(ours, functional.linear(rows, whole, state[f"{layer}.bias"]))
        assert made(engine, "flux")[0].std() > 0


@pytest.mark.parametrize("matmul", [linear.INT_MM, linear.FLOAT32])
@pytest.mark.parametrize("layout", ["int8", "rotated-int8"])
def test_int8_products_on_a_cpu_are_those_of_comfy_kitchen(layout, matmul, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(linear, "CPU_MATMUL", matmul)
    state = own_pipeline(folder("flux")).transformer.state_dict()
    with load(folder("flux"), transformer_weights_path=write_quantized(tmp_path / "x.sft", state, layout)) as engine:
        layer, rows = engine._model.pipeline.transformer.transformer_blocks[0].attn.to_q, torch.randn(2, 5, 32)
        weight, rotation = layer.quantized, dict(convrot=layout != "int8", convrot_groupsize=16)
        expected = comfy_kitchen.int8_linear(
            rows, weight.codes, weight.parts["scale"], layer.bias, rows.dtype, **rotation
        )
        torch.testing.assert_close(layer(rows), expected)


def rounded(rows):
    """Quantize to rotated int8 with a scale for each row and dequantize, following ConvRot's definition."""
    size = next(size for size in (256, 64, 16, 4) if rows.shape[-1] % size == 0)
    rotated = (rows.unflatten(-1, (-1, size)) @ hadamard(size)).flatten(-2)
    scale = rotated.abs().amax(-1, keepdim=True) / 127
    return (((rotated / scale).round() * scale).unflatten(-1, (-1, size)) @ hadamard(size)).flatten(-2)


def test_int8_matmul_rounds_the_weights_and_inputs_of_both_experts_blocks(folder):
    pipe = own_pipeline(folder("wan22"))
    torch.manual_seed(0)
    with load(folder("wan22"), quantization="int8-matmul") as engine:
        for name in ("transformer", "transformer_2"):
            ours, theirs = getattr(engine._model.pipeline, name), dict(getattr(pipe, name).named_modules())
            paths = {path for path, layer in theirs.items() if isinstance(layer, torch.nn.Linear)}
            assert quantized_paths(ours) == {path for path in paths if path.startswith("blocks.")}
            for path in quantized_paths(ours):
                rows = torch.randn(3, theirs[path].in_features)
                expected = functional.linear(rounded(rows), rounded(theirs[path].weight), theirs[path].bias)
                torch.testing.assert_close(ours.get_submodule(path)(rows), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "family", ["sdxl", "sd3", "zimage", "qwenimage21", "krea2", "flux3", "minimax-h3", "hunyuanvideo15", "ltx2"]
)
@pytest.mark.long
def test_int8_matmul_runs_on_each_family(family, folder, engine):
    call = dict(seed=1, diffusers_kwargs=tiny.ALL_CALLS[family])
    with load(folder(family), quantization="int8-matmul", text_encoder_quantization="int8-matmul") as ours:
        assert all(map(quantized_paths, [*ours._model.denoisers, ours._model.pipeline.text_encoder]))
        assert 30 < psnr(arrays(ours.generate(**call))[0], arrays(engine(family).generate(**call))[0]) < 100


@pytest.mark.parametrize(("method", "error"), [("int8", 1 / 254), ("fp8", 1 / 16), ("int8-matmul", 1 / 64)])
def test_every_text_encoder_is_quantized(method, error, folder):
    pipe = own_pipeline(folder("flux"))
    with load(folder("flux"), text_encoder_quantization=method) as engine:
        for name in ("text_encoder", "text_encoder_2"):
            ours = getattr(engine._model.pipeline, name)
            assert quantized_paths(ours)
            for path in quantized_paths(ours):
                layer, weight = ours.get_submodule(path), getattr(pipe, name).get_submodule(path).weight
                assert layer.codes.nbytes == weight.numel()
                assert (layer.weight.dequantize() - weight).abs().max() <= 1.001 * error * weight.abs().max()
        assert not quantized_paths(engine._model.pipeline.transformer)
        assert psnr(made(engine, "flux"), stock(pipe, 1, **tiny.CALLS["flux"])) > 35


def test_int8_matmul_turns_an_fp8_file_into_rotated_int8_and_other_methods_refuse_it(folder, tmp_path):
    file = write_quantized(tmp_path / "x.safetensors", own_pipeline(folder("flux")).transformer.state_dict(), "fp8")
    with load(folder("flux"), transformer_weights_path=file, quantization="int8-matmul") as engine:
        layer = engine._model.pipeline.transformer.transformer_blocks[0].attn.to_q
        assert (layer.format, layer.settings["convrot"]) == ("int8_tensorwise", True)
    with pytest.raises(RequestError, match=r"quantization: .* is quantized already"):
        load(folder("flux"), transformer_weights_path=file, quantization="int8")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")
@pytest.mark.parametrize("layout", ["rotated-int8", "fp8", "nvfp4"])
def test_a_quantized_file_gives_its_image_under_offload_sleep_and_compiling(layout, folder, tmp_path, monkeypatch):
    state = original_names.FLUX(own_pipeline(folder("demo")).transformer.state_dict())
    file = dict(transformer_weights_path=write_quantized(tmp_path / "x.safetensors", state, layout))
    with load("demo", **file) as engine:
        expected = arrays(engine.generate(**QUICK))
        engine.sleep()
        engine.wake_up()
        assert same(arrays(engine.generate(**QUICK)), expected)
    with load("demo", **file, dit_cpu_offload=True, dit_layerwise_offload=True) as engine:
        assert psnr(arrays(engine.generate(**QUICK)), expected) > 50
    counts = {"built": 0, "run": 0}
    torch.compiler.reset()
    monkeypatch.setattr("impasto.compilation.compiler.build", counting_build(counts))
    if layout == "rotated-int8":  # rewrites change last bits, and so which way activations round: see the next test
        monkeypatch.setattr("impasto.compilation.compiler.rewrite", lambda graph: None)
    with load("demo", **file, enable_torch_compile=True, batching_max_size=1) as engine:
        assert psnr(arrays(engine.generate(**QUICK)), expected) > 50
    assert 0 < counts["built"] <= 3 < counts["run"]  # as for plain weights, so no layer breaks a graph


@pytest.mark.long
def test_the_speed_mode_tolerates_the_rounding_of_int8_activations(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr("impasto.compilation.compiler.build", counting_build({"built": 0, "run": 0}))
    monkeypatch.setattr("impasto.compilation.denoiser._SHORT_CALL", 0)  # so that it is not also compiled whole
    with load("demo", quantization="int8-matmul", performance_mode="speed", batching_max_size=1) as engine:
        (entry,) = (entry for entry in engine.stats()["speed"] if entry["what"].startswith("transformer"))
    assert entry["failed"] == {} and "compiled blocks" in entry["ms"]
