"""The rewrite that chooses the library for a large matmul or convolution on a CPU."""

import pytest
import torch
from torch.nn.functional import conv2d

from impasto.compilation import autotune, compiler

from kernel_times import assume_gain

LAYERS = {
    "linear": (lambda: torch.nn.Linear(512, 256), (2, 5, 512)),
    "no bias": (lambda: torch.nn.Linear(512, 256, bias=False), (3, 512)),
    "convolution": (lambda: torch.nn.Conv2d(128, 128, 3, stride=2, padding=1), (2, 128, 5, 7)),
}


@pytest.mark.parametrize(("gain", "is_rewritten"), [(2, True), (1.05, False)])
@pytest.mark.parametrize(
    ("kind", "dtype", "call"),
    [
        ("linear", torch.float32, "onednn_linear"),
        ("no bias", torch.float32, "onednn_linear"),
        ("linear", torch.bfloat16, ".float()"),
        ("convolution", torch.bfloat16, ".float()"),
    ],
)
def test_another_library_is_used_only_if_it_is_clearly_faster(kind, dtype, call, gain, is_rewritten, monkeypatch):
    torch.compiler.reset()
    make, shape = LAYERS[kind]
    layer, input, codes = make().to(dtype), torch.randn(shape).to(dtype), []
    assume_gain(monkeypatch, gain)
    monkeypatch.setattr(compiler, "build", lambda graph, inputs: codes.append(graph.code) or graph)
    autotune.kernel_results(reset=True)
    with torch.no_grad():
        found = torch.compile(lambda x: layer(x), dynamic=True, backend=compiler.backend)(input)
        torch.testing.assert_close(found, layer(input), rtol=0, atol=1e-5 if dtype == torch.float32 else 2e-2)
    assert (call in codes[0]) == is_rewritten


@pytest.mark.parametrize(
    ("convolve", "kernel", "side"),
    [
        pytest.param(lambda x, w: conv2d(x, w, None, padding=1), 3, 8, id="a setting by name"),
        pytest.param(lambda x, w: conv2d(x, w, None, 1, x.shape[-1] // 8), 3, 8, id="a setting from a size"),
        pytest.param(lambda x, w: conv2d(x, w, None, 20), 20, 20, id="a large kernel"),
        pytest.param(lambda x, w: conv2d(x, w, None, 1, 0, (9, 9)), 3, 20, id="a dilated kernel"),
    ],
)
def test_an_unusual_convolution_keeps_its_output(convolve, kernel, side, monkeypatch):
    torch.compiler.reset()
    assume_gain(monkeypatch, 2)
    monkeypatch.setattr(compiler, "build", lambda graph, inputs: graph)
    autotune.kernel_results(reset=True)
    input, weight = torch.randn(1, 128, side, side).bfloat16(), torch.randn(128, 128, kernel, kernel).bfloat16()
    found = torch.compile(convolve, dynamic=True, backend=compiler.backend)(input, weight)
    torch.testing.assert_close(found, convolve(input, weight), rtol=2e-2, atol=2e-2)


@pytest.mark.long
def test_inductor_compiles_the_other_library(monkeypatch):
    torch.compiler.reset()
    assume_gain(monkeypatch, 2)
    autotune.kernel_results(reset=True)
    layer, input = torch.nn.Linear(512, 256), torch.randn(2, 5, 512)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(layer, backend=compiler.backend)(input), layer(input))
    assert [result.chosen for result in autotune.kernel_results().values()] == ["oneDNN"]
