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
