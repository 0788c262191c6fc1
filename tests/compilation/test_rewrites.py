"""Tests of the graph rewrites. The CUDA rewrites run on the CPU, and the Triton kernel in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from torch.nn.functional import gelu, linear

from impasto.compilation import compiler, rewrites

pytest.importorskip("triton")

RULES = dict(rewrites.BY_DEVICE)


def norm_and_rotate(pieces, weights, eps, cos, sin):
    normed = [torch.rms_norm(x, x.shape[-1:], w, e) for x, w, e in zip(pieces, weights, eps, strict=True)]
    return apply_rotary_emb(torch.cat(normed, 1), (cos[0, :, 0], sin[0, :, 0]), sequence_dim=1)


@pytest.fixture
def rewritten(monkeypatch):
    """A function that checks a function's outputs under a device's rewrites, and returns the rewritten code."""
    from impasto.compilation import triton_kernels

    def check(device, function, *calls, tolerance=1e-4):
        codes = []
        monkeypatch.setattr(rewrites, "BY_DEVICE", {"cpu": RULES[device]})
        monkeypatch.setattr(compiler, "build", lambda graph, inputs: codes.append(graph.code) or graph)
        compiled = compiler.compile_forward(function, dynamic=True)
        for call in calls:
            with torch.no_grad():
                torch.testing.assert_close(compiled(*call), function(*call), atol=tolerance, rtol=0)
        (code,) = codes
        return code

    triton_kernels.norm_and_rotate.register_kernel("cpu")(norm_and_rotate)
    torch.compiler.reset()
    yield check
    torch.compiler.reset()


@pytest.mark.parametrize("kind", [FluxTransformerBlock, FluxSingleTransformerBlock])
@pytest.mark.parametrize("device", RULES)
def test_a_block_keeps_its_output_at_any_size(device, kind, rewritten):
    torch.manual_seed(0)
    block = kind(32, 2, 16)
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    calls = [
        (torch.randn(b, n, 32), torch.randn(b, text, 32), torch.randn(b, 32), tuple(torch.randn(2, n + text, 16)))
        for b, n, text in [(2, 9, 5), (3, 12, 7)]
    ]
    # The fused matmul's GELU is the tanh form on a GPU only.
    code = rewritten(device, block.forward, *calls, tolerance=2e-2 if device == "cuda" else 1e-4)
    assert "nn.gelu" not in code
    if device == "cuda":
        assert code.count("impasto.norm_and_rotate") == 2 and "rms_norm" not in code and "_addmm_activation" in code


@pytest.mark.parametrize("dim", [1, 2])
def test_a_rotation_that_the_kernel_does_not_fit_is_flipped(dim, rewritten):
    def rotate(x, weight, cos, sin):
        normed = torch.rms_norm(x, (8,), weight, 1e-6) if dim == 2 else x
        return apply_rotary_emb(normed, (cos, sin), sequence_dim=dim)

    code = rewritten("cuda", rotate, (torch.randn(2, 5, 5, 8), torch.randn(8), *torch.randn(2, 5, 8)))
    assert "flip" in code and "stack" not in code and "norm_and_rotate" not in code


def test_similar_patterns_are_not_rewritten(rewritten):
    def function(x, weight, bias):
        a, b = x.reshape(3, -1, 2).unbind(-1)
        shared = linear(x, weight, bias)
        exact, unbiased = gelu(linear(x, weight, bias)), gelu(linear(x, weight), approximate="tanh")
        return torch.stack([-a, b], dim=-1), shared + gelu(shared, approximate="tanh"), exact, unbiased

    code = rewritten("cuda", function, (torch.randn(3, 8), torch.randn(8, 8), torch.randn(8)))
    assert "flip" not in code and "_addmm_activation" not in code


@pytest.mark.parametrize("device", RULES)
def test_writes_in_place_are_kept_in_their_order(device, rewritten):
    def function(x, weight, bias):
        x = x.clone()
        x.clamp_(max=0.5)
        hidden = linear(x, weight, bias)
        x[1:].mul_(3)
        return gelu(hidden, approximate="tanh"), x

    rewritten(device, function, (torch.randn(3, 8), torch.randn(8, 8), torch.randn(8)))


def test_the_rotary_kernel_agrees_with_diffusers(tmp_path):
    pieces = [torch.randn(2, tokens, 3, 9, 16)[:, :, 1] for tokens in (2, 0, 3)]
    arguments = pieces, list(torch.randn(3, 16)), [0.1, 0.2, 0.3], *torch.randn(2, 1, 5, 1, 16)
    torch.save(arguments, file := tmp_path / "tensors.pt")
    script = "from impasto.compilation.triton_kernels import *"
    script += "; torch.save(norm_and_rotate(*torch.load(f := input())), f)"
    subprocess.run(
        [sys.executable, "-c", script], input=bytes(file), env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )
    torch.testing.assert_close(torch.load(file), norm_and_rotate(*arguments))
