"""Pipelines that compare the classes of their parts."""

import diffusers
import pytest

from impasto import Engine, accelerate

import tiny
from helpers import arrays, same, stock, stock_pipeline
from tiny import special


def test_a_pipeline_that_compares_its_schedulers_class_equals_stock(tmp_path):
    folder, call = special.build("bria", tmp_path), tiny.CALLS["flux"]
    with Engine.from_pretrained(folder, dit_precision="fp32") as engine:
        assert same(arrays(engine.generate(**call, seed=1)), stock(stock_pipeline(folder), 1, **call))


@pytest.mark.parametrize("is_request", [True, False], ids=["request", "accelerate"])
def test_every_part_that_a_run_sees_has_a_class_equal_to_the_real_one(is_request, tmp_path):
    tiny.build("sd", tmp_path)
    real, seen = stock_pipeline(tmp_path), {}

    def look(pipe, step, timestep, tensors):
        seen.update({name: type(part) for name, part in pipe.components.items()}, pipeline=type(pipe))
        return tensors

    with accelerate(real) as fast:
        if is_request:
            fast.engine.generate(**tiny.CALLS["sd"], diffusers_kwargs={"callback_on_step_end": look})
        else:
            fast(**tiny.CALLS["sd"], callback_on_step_end=look)
    expected = {name: type(part) for name, part in real.components.items()} | {"pipeline": type(real)}
    assert seen == expected
    assert set(seen.values()) == set(expected.values())
    assert seen["scheduler"] != diffusers.EulerDiscreteScheduler
