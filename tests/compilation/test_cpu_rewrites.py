"""Tests of the CPU's rewrites of convolutions and strided writes. The rewritten graphs run uncompiled."""

import pytest
import torch
from torch.nn import Conv1d, Conv2d, Conv3d

from impasto.compilation.rewrites import rewrite


def rewritten(function, *calls, dynamic=False):
    """Check the values and the layout of a function's outputs under the rewrites, and return the one graph's code."""
    codes = []

    def backend(graph, inputs):
        rewrite(graph)
        codes.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(lambda x: function(x), backend=backend, dynamic=dynamic, fullgraph=True)
    with torch.no_grad():
        for x in calls:
            torch.testing.assert_close(compiled(x), function(x), check_stride=True)
    torch.compiler.reset()
    (code,) = codes
    return code


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (Conv2d(3, 5, 1), torch.randn(2, 3, 4, 6)),
        (Conv2d(3, 5, 1, bias=False), torch.randn(2, 3, 4, 6).contiguous(memory_format=torch.channels_last)),
        (Conv2d(3, 5, (2, 3), stride=(2, 3)), torch.randn(2, 3, 5, 10)),  # the last row and column are left out
        (Conv3d(3, 5, (1, 2, 2), stride=(1, 2, 2)), torch.randn(2, 3, 3, 4, 6)),
        (Conv1d(3, 5, 2, stride=2), torch.randn(2, 3, 8)),
    ],
)
def test_a_convolution_of_patches_becomes_a_matmul(layer, x):
    assert "torch.conv" not in rewritten(layer, x)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (Conv2d(4, 4, 2), (2, 4, 6, 6)),
        (Conv2d(4, 4, 1, stride=2), (2, 4, 6, 6)),
        (Conv2d(4, 4, 2, stride=2, padding=1), (2, 4, 6, 6)),
        (Conv2d(4, 4, 2, stride=2, dilation=2), (2, 4, 6, 6)),
        (Conv2d(4, 4, 1, groups=2), (2, 4, 6, 6)),
        (Conv2d(4, 4, 1), (4, 6, 6)),
        (Conv2d(256, 256, 1), (1, 256, 40, 40)),
    ],
)
def test_other_convolutions_are_kept(layer, shape):
    assert "torch.conv2d" in rewritten(layer, torch.randn(shape))


def test_one_graph_still_serves_small_and_large_convolutions():
    rewritten(Conv2d(256, 256, 1), torch.randn(2, 256, 3, 4), torch.randn(3, 256, 30, 40), dynamic=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_even_and_odd_columns_are_stacked(dynamic):
    def interleave(x):
        x = x.reshape(len(x), 3, 8)
        out, half = torch.empty_like(x), x[..., :4].double()
        out[..., 0::2] = half
        half += 1
        out[..., 1::2] = half[:1]
        out[0] *= 2
        return out

    code = rewritten(interleave, torch.randn(2, 24), dynamic=dynamic)
    assert "torch.stack" in code and "slice(1, None, 2))] =" not in code


def read_between(x):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 0::2]
    out[..., 1::2] = out[..., 0::2] * 2
    return out


def fill(x):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 1:2]
    out[..., 1::2] = x[..., :1]
    return out


@pytest.mark.parametrize(
    ("function", "x"), [(read_between, torch.randn(3, 4)), (fill, torch.randn(3, 5)), (fill, torch.randn(4, 6).T)]
)
def test_other_strided_writes_are_kept(function, x):
    assert "torch.stack" not in rewritten(function, x)
