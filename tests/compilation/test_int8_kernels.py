"""The int8 kernels against their definitions, and the rewrites for layers that share an input."""

import copy
import gc

import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
from torch.nn import functional

from impasto.compilation import compiler
from impasto.compilation.int8 import linear, native, packed
from impasto.compilation.int8.convolution import quantize_convolution
from impasto.compilation.int8.linear import FLOAT32, FUSED, INT_MM, PACKED, Kernels
from impasto.models.formats.quantized import Quantized, set_quantized
from impasto.models.transforms.int8_kernels import store_siblings_together

from weight_files import hadamard

needs_vnni = pytest.mark.skipif(not torch.cpu._is_vnni_supported(), reason="oneDNN's int8 sums may saturate")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def in_int8(module, **kernels):
    module = copy.deepcopy(module)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            set_quantized([layer], Quantized.of(layer.weight.data, "int8-matmul"), layer.weight.dtype)
            layer.use_kernels(Kernels(**kernels))
    return module


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("group", "width"), [(1, 37), (4, 20), (16, 48), (64, 192), (256, 768), (1024, 1024)])
def test_the_native_quantizer_rotates_and_rounds_each_row(group, width, dtype):
    input = (torch.randn(3, 2, width) * torch.tensor([1e-3, 1, 1e3])[:, None, None]).to(dtype).transpose(0, 1)
    rows = input.reshape(6, width).double()
    rotated = rows if group == 1 else (rows.view(-1, group) @ hadamard(group).double()).view_as(rows)
    codes, scales = native.quantize_rows(input, group)
    torch.testing.assert_close(scales.double(), rotated.abs().amax(1, keepdim=True) / 127, rtol=1e-5, atol=0)
    assert (codes - rotated / scales).abs().max() <= 0.501


def test_a_row_of_zeros_or_with_a_nan_affects_only_its_own_output():
    layer, rows = in_int8(torch.nn.Linear(64, 8), native=True), torch.randn(3, 64)
    expected = layer(rows[2:])[0]
    rows[0], rows[1, 5] = 0, torch.nan
    zeros, nans, other = layer(rows)
    assert torch.equal(zeros, layer.bias) and nans.isnan().all() and torch.equal(other, expected)


@pytest.mark.parametrize(("outputs", "bias"), [(72, True), (72, False), (70, True)])  # 70 is padded for the matmul
@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("matmul", [INT_MM, FLOAT32, pytest.param(PACKED, marks=needs_vnni)])
def test_every_matmul_gives_the_output_of_comfy_kitchen(matmul, is_native, outputs, bias):
    layer, input = torch.nn.Linear(256, outputs, bias), torch.randn(2, 5, 256)
    expected = in_int8(layer, matmul=FUSED)(input)
    torch.testing.assert_close(in_int8(layer, matmul=matmul, native=is_native)(input), expected)


@needs_vnni
def test_a_packed_layer_holds_its_weight_once_and_frees_it():
    plain, before = torch.nn.Linear(64, 72), len(packed._PACKED)
    layer = in_int8(plain, matmul=PACKED)
    assert layer.codes.numel() == 1 and len(packed._PACKED) == before + 1
    assert torch.equal(layer.weight.dequantize(), in_int8(plain).weight.dequantize())
    del layer
    gc.collect()
    assert len(packed._PACKED) <= before


@pytest.fixture
def rewritten(monkeypatch):
    """A function that checks that the rewrites keep a call's output, and returns the rewritten code."""

    def check(function, *args):
        codes = []
        monkeypatch.setattr(compiler, "build", lambda graph, inputs: codes.append(graph.code) or graph)
        found = torch.compile(function, dynamic=True, fullgraph=True, backend=compiler.backend)(*copy.deepcopy(args))
        torch.testing.assert_close(found, function(*args), atol=5e-3, rtol=0)
        return codes[0]

    yield check
    torch.compiler.reset()


def block_call():
    return torch.randn(2, 9, 64), torch.randn(2, 5, 64), torch.randn(2, 64), tuple(torch.randn(2, 14, 16))


@pytest.mark.parametrize("is_native", [True, False])
def test_layers_that_share_an_input_quantize_it_once(is_native, rewritten):
    block = in_int8(FluxSingleTransformerBlock(64, 4, 16), native=is_native)
    # Of six layers, the queries, keys, values and the MLP share an input.
    assert rewritten(block.forward, *block_call()).count("torch.ops.impasto.quantize_rows") == 3


def test_queries_keys_and_values_are_one_matmul_with_no_copy_of_their_weights(rewritten, monkeypatch):
    block, weights, concatenate = in_int8(FluxSingleTransformerBlock(64, 4, 16), matmul=FUSED), [], linear._concatenate
    monkeypatch.setattr(linear, "_concatenate", lambda parts: weights.append(concatenate(parts)) or weights[-1])
    store_siblings_together(block.attn)
    assert rewritten(block.forward, *block_call()).count("torch.ops.impasto.fused_int8_linear") == 4
    (fused,) = (
        weight
        for weight in weights
        if weight.shape == (3 * 64, 64) and weight.data_ptr() != block.norm.linear.codes.data_ptr()
    )
    assert fused.data_ptr() == block.attn.to_q.codes.data_ptr()


@pytest.mark.parametrize("matmul", [None, FUSED])
@pytest.mark.parametrize("write", [lambda x: x[0].mul_(2), lambda x: functional.silu(x, inplace=True)])
def test_an_input_that_is_overwritten_between_two_layers_is_quantized_again(write, matmul, rewritten):
    layers = in_int8(torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(3)), matmul=matmul)

    def call(x):
        first = layers[0](x)
        write(x)
        return first, layers[2](x), layers[1](x)

    assert rewritten(call, torch.randn(3, 16)).count("torch.ops.impasto.") == 2


CONVOLUTIONS = {
    "plain": (lambda: torch.nn.Conv2d(32, 48, 3, padding=1), (9, 7)),
    "strided": (lambda: torch.nn.Conv2d(32, 48, 3, stride=2, dilation=2, bias=False), (9, 12)),
    "causal": (lambda: WanCausalConv3d(32, 48, 3, padding=1), (2, 5, 6)),
}


@needs_vnni
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_an_int8_convolution_is_close_to_stock_for_each_sample_whatever_its_batch(kind, dtype, rewritten):
    make, size = CONVOLUTIONS[kind]
    stock, noise = make().to(dtype), torch.randn(32, *size)
    input = torch.stack([noise * 100, noise.relu(), functional.silu(noise), -noise.abs() - 1]).to(dtype)
    quantize_convolution(layer := copy.deepcopy(stock))
    output = layer(input)
    for sample, ours, theirs in zip(input, output, stock(input).float(), strict=True):
        assert 1e-3 < (ours - theirs).norm() / theirs.norm() < 2e-2
        assert torch.equal(layer(sample[None])[0], ours)
    assert output.dtype == dtype and not layer(input * torch.nan).isfinite().any()
    if dtype == torch.float32:
        assert "packed_convolution" in rewritten(layer.forward, input)
