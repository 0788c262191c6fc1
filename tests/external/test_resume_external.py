"""A model outside diffusers resumes through the same checkpoints."""

import pytest
from resuming import attempt

from impasto import Engine

from helpers import arrays, same
from toy_model import build


@pytest.mark.parametrize(("style", "restored"), [("stock", 14), ("tuple", 11)])
def test_an_external_model_resumes(tmp_path, style, restored):
    """The last call is repeated as a check. In the "tuple" style, so are the three that fill the KV caches."""
    request = {"prompt": "a fox", "seed": 3}
    with Engine.from_pretrained(build(tmp_path, style), device="cpu") as engine:
        whole = attempt(engine, request)
        again = attempt(engine, request, whole.first(15))
    assert same(arrays(again.result), arrays(whole.result)) and not again.result.warnings
    assert (again.metric("resumed_from_step"), again.metric("denoiser_calls_restored")) == (5, restored)


def test_a_denoiser_that_counts_its_calls_repeats_them(tmp_path):
    """As TeaCache does. The last call's output alone would not show it."""

    def count(network, args):
        network.calls += 1

    request = {"prompt": "a fox", "seed": 3}
    with Engine.from_pretrained(build(tmp_path, "stock"), device="cpu") as engine:
        (network := engine._model.denoisers[0]).register_forward_pre_hook(count)
        network.calls = 0
        whole = attempt(engine, request)
        unbroken, network.calls = network.calls, 0
        with pytest.warns(match="repeated 15 denoiser calls"):
            attempt(engine, request, whole.first(15))
    assert network.calls == unbroken
