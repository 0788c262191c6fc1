"""Tests of the graph rewrites. The CUDA rewrites run on the CPU, and the Triton kernel in Triton's interpreter."""

import math
import os
import subprocess
import sys

import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from torch.nn.functional import gelu, layer_norm, linear

from impasto.compilation import autotune, compiler, kitchen_kernels, rewrites
from impasto.compilation.rewrites import choice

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
    monkeypatch.setattr(choice, "_MIN_GAIN", 1e-9)
    monkeypatch.setattr(choice, "_compile", lambda graph, tensors: graph)
    monkeypatch.setattr(autotune, "_MIN_SPEEDUP", 0)  # the last correct candidate is chosen
    autotune.kernel_results(reset=True)
    torch.compiler.reset()
    yield check
    torch.compiler.reset()


@pytest.fixture
def kitchen(monkeypatch):
    """Offer comfy-kitchen's operators as on a GPU. They run their eager forms."""
    monkeypatch.setattr(kitchen_kernels, "has_gpu_kernels", lambda: True)


def reports():
    return [result.report() for result in autotune.kernel_results().values()]


def block_and_calls(kind):
    torch.manual_seed(0)
    block = kind(32, 2, 16)
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    calls = [
        (torch.randn(b, n, 32), torch.randn(b, text, 32), torch.randn(b, 32), tuple(torch.randn(2, n + text, 16)))
        for b, n, text in [(2, 9, 5), (3, 12, 7)]
    ]
    return block, calls


@pytest.mark.parametrize("kind", [FluxTransformerBlock, FluxSingleTransformerBlock])
@pytest.mark.parametrize("device", RULES)
def test_a_block_keeps_its_output_at_any_size(device, kind, rewritten, kitchen):
    block, calls = block_and_calls(kind)
    # The fused matmul's GELU is the tanh form on a GPU only.
    code = rewritten(device, block.forward, *calls, tolerance=2e-2 if device == "cuda" else 1e-4)
    assert "nn.gelu" not in code
    if device == "cuda":
        is_joint = kind is FluxTransformerBlock  # ours competes only where there are tokens to concatenate
        assert code.count("impasto.norm_and_rotate" if is_joint else "comfy_kitchen.rms_rope1") == 2
        assert code.count("comfy_kitchen.adaln") == (4 if is_joint else 1)
        assert "rms_norm" not in code and "layer_norm" not in code and "_addmm_activation" in code
        rope = next(report for report in reports() if report["what"] == "QK norm and RoPE on 2 x 14 x 2 x 16")
        assert list(rope["ms"]) == ["stock", "Inductor", "comfy-kitchen", "Triton"][: 3 + is_joint]
        assert not any(report["failed"] for report in reports())


def test_comfy_kitchen_takes_a_bare_rotation_and_a_modulated_rms_norm(rewritten, kitchen):
    def function(x, scale, shift, cos, sin):
        modulated = (1 + scale) * torch.nn.functional.rms_norm(x, (8,), None, 0.5) + shift
        return apply_rotary_emb(modulated, (cos, sin), sequence_dim=1)

    calls = [
        (torch.randn(2, 3, n, 8).transpose(1, 2), *torch.randn(2, 2, 1, 1, 8), *torch.randn(2, n, 8)) for n in (5, 7)
    ]
    code = rewritten("cuda", function, *calls)
    assert "comfy_kitchen.rms_adaln" in code and "comfy_kitchen.apply_rope1" in code


@pytest.mark.parametrize(
    ("casts", "table_dtype", "is_fused"),
    [(True, torch.float32, True), (False, torch.float32, True), (False, torch.bfloat16, False)],
    ids=["cast", "promoted", "in bfloat16"],
)
def test_a_rotation_in_float32_gets_a_kernel_however_it_is_written(casts, table_dtype, is_fused, rewritten, kitchen):
    def function(x, cos, sin):
        a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
        rotated = torch.stack([-b, a], dim=-1).flatten(3)
        return (x.float() * cos + rotated.float() * sin if casts else x * cos + rotated * sin).to(x.dtype)

    call = torch.randn(2, 5, 3, 8).bfloat16(), *torch.randn(2, 1, 5, 1, 8).to(table_dtype)
    assert ("comfy_kitchen.apply_rope1" in rewritten("cuda", function, call, tolerance=0.05)) == is_fused


@pytest.mark.parametrize("fault", ["wrong", "raises", "slow"])
def test_a_pattern_is_left_to_inductor_unless_a_kernel_is_right_and_faster(fault, rewritten, kitchen, monkeypatch):
    adaln = kitchen_kernels.adaln
    if fault == "slow":
        monkeypatch.setattr(choice, "_MIN_GAIN", math.inf)
    else:
        faulty = (lambda x, scale, shift, eps: adaln(x, shift, scale, eps)) if fault == "wrong" else (lambda *_: 1 / 0)
        monkeypatch.setattr(kitchen_kernels, "adaln", faulty)
    call = tuple(torch.randn(3, 2, 5, 8))
    code = rewritten("cuda", lambda x, scale, shift: layer_norm(x, (8,)) * (1 + scale) + shift, call)
    (report,) = reports()
    assert "comfy_kitchen" not in code and report["chosen"] == "Inductor"
    assert list(report["failed"]) == ([] if fault == "slow" else ["comfy-kitchen"])


def test_other_modulations_get_no_kernel(rewritten, kitchen):
    def function(x, scale, shift):
        weighted, shared = layer_norm(x, (8,), shift[0, 0]), layer_norm(x, (8,))
        return (
            weighted * (1 + scale) + shift,
            shared * (1 + scale) + shared,
            layer_norm(x, (8,)) * (2 + scale) + shift,
            layer_norm(x, (5, 8)) * (1 + scale) + shift,
            layer_norm(x, (8,)) * (1 + scale.double()) + shift,
            layer_norm(x[:1], (8,)) * (1 + scale) + shift,
            layer_norm(x, (8,)) * (1 + scale) + 1,
        )

    assert "comfy_kitchen" not in rewritten("cuda", function, tuple(torch.randn(3, 2, 5, 8))) and not reports()


@pytest.mark.slow
def test_candidates_compile_inside_a_compilation(kitchen, monkeypatch):
    monkeypatch.setattr(rewrites, "BY_DEVICE", {"cpu": RULES["cuda"]})
    monkeypatch.setattr(autotune, "_MIN_SPEEDUP", 0)
    monkeypatch.setattr(choice, "_MIN_GAIN", 1e-9)
    autotune.kernel_results(reset=True)

    def function(x, weight, cos, sin):
        return apply_rotary_emb(torch.rms_norm(x, (8,), weight, 1e-6), (cos, sin), sequence_dim=1) + 1

    compiled = compiler.compile_forward(function, dynamic=True)
    for tokens in (5, 7):
        call = torch.randn(2, tokens, 3, 4, 8)[:, :, 1], torch.randn(8), *torch.randn(2, tokens, 8)
        torch.testing.assert_close(compiled(*call), function(*call))
    assert [(report["chosen"], report["failed"]) for report in reports()] == [("comfy-kitchen", {})]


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
