"""The private names of diffusers that distributed/diffusers_patches.py replaces or calls are as it expects."""

import ast
import inspect

import pytest
from diffusers.hooks import context_parallel, tensor_parallel
from diffusers.models import attention_dispatch

ATTENTION = "query key value attn_mask dropout_p is_causal scale enable_gqa return_lse"
OPS = "forward_op backward_op _parallel_config"


def source_of(module):
    """Parse the file, since another test may have patched the module itself."""
    return ast.parse(inspect.getsource(module))


@pytest.mark.parametrize(
    ("module", "name", "parameters"),
    [
        (context_parallel, "_all_gather_anything", "tensor dim group"),
        (attention_dispatch, "_native_attention_forward_op", f"ctx {ATTENTION} _save_ctx _parallel_config"),
        (attention_dispatch, "_templated_unified_attention", f"{ATTENTION} {OPS} scatter_idx gather_idx"),
        (attention_dispatch, "_templated_context_parallel_attention", f"{ATTENTION} {OPS}"),
        (attention_dispatch, "TemplatedRingAnythingAttention.forward", f"ctx {ATTENTION} {OPS}"),
        (attention_dispatch, "TemplatedUlyssesAnythingAttention.forward", f"ctx {ATTENTION} {OPS}"),
    ],
)
def test_a_function_has_the_expected_parameters_and_diffusers_still_uses_it(module, name, parameters):
    tree = node = source_of(module)
    for part in name.split("."):
        (node,) = [child for child in node.body if getattr(child, "name", None) == part]
    assert [argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)] == parameters.split()
    assert name.partition(".")[0] in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def test_tensor_parallelism_still_reads_its_list_of_devices():
    names = (node for node in ast.walk(source_of(tensor_parallel)) if isinstance(node, ast.Name))
    assert "_SUPPORTED_TP_DEVICES" in {name.id for name in names if isinstance(name.ctx, ast.Load)}
