"""Keeps the table in docs/reference/models.md true, by trying each of its cells."""

import copy
import json
from pathlib import Path

import pytest

from impasto import RequestError
from impasto.models.transforms import compile

import tiny
from helpers import arrays, same
from loading import as_offloaded, load, write_lora
from tuning import quick_plan

pytestmark = pytest.mark.long

PAGE = (Path(__file__).parents[2] / "docs/reference/models.md").read_text().partition("\n## ")[0]
HEAD, _, *ROWS = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in PAGE.splitlines() if line[:1] == "|")
TABLE = {row[1]: dict(zip(HEAD, row, strict=True)) for row in ROWS}
CACHE = dict(max_warmup_steps=1, residual_diff_threshold=1)


@pytest.fixture(scope="module")
def families(folder):
    """Map each pipeline class to its first tiny family."""
    classes = {
        f: json.loads(next(folder(f).glob("*model_index.json")).read_text())["_class_name"] for f in tiny.ALL_CALLS
    }
    return {name: family for family, name in reversed(classes.items())}


def test_the_rows_are_the_tested_pipelines(families):
    assert set(TABLE) == set(families)
    assert {name for name, row in TABLE.items() if row["Weights"] == "trained"} == {"FluxPipeline", "DDPMPipeline"}


def yes_or_no(attempt):
    try:
        assert attempt()
    except RequestError:
        return "no"
    return "yes"


@pytest.mark.parametrize("name", TABLE)
def test_a_row(name, families, engine, folder, tmp_path):
    family = families[name]
    plain, call = engine(family), tiny.ALL_CALLS[family] | {"num_inference_steps": 2}
    denoiser = "unet" if family in tiny.UNETS else "transformer"

    def generate(model=plain, **options):
        return model.generate(seed=0, diffusers_kwargs=call, **options)

    def loaded(**options):
        with load(folder(family), **options) as model:
            return arrays(generate(model))

    def plan():
        longer = tiny.call_of(family, steps=5)
        prompts = [longer.pop("prompt"), "b"] if "prompt" in longer else None
        return bool(quick_plan(plain, prompts, speedup=1.4, diffusers_kwargs=longer).weights)

    def block_cache():
        longer = call | {"num_inference_steps": 4}
        return plain.generate(cache_config=CACHE, diffusers_kwargs=longer).metrics["steps_skipped"][0]

    def offload():
        with load(folder(family)) as model:
            as_offloaded(model._model.denoisers)
            return same(loaded(dit_cpu_offload=True, dit_layerwise_offload=True), arrays(generate(model)))

    def lora():
        file = write_lora(tmp_path / "a.safetensors", plain._model.pipeline, 0, ("to_v", "to_out.0"), (denoiser,))
        return not same(loaded(lora_path=file), base)

    def compiles():
        """Apply the transform to a copy of the denoiser. Loading with the option would compile it, in the warm-up."""
        module = getattr(plain._model.pipeline, denoiser)
        module = type(module).from_config(module.config)
        options = plain._model.options.model_copy(update={"enable_torch_compile": True})
        model = copy.copy(plain._model)
        model.options, model.held = options, {denoiser: module}
        compile.Compile().apply(model)
        return "whole" if compile.compiles_whole(module) else "blocks"

    base = arrays(generate())
    found = {
        "Plans": yes_or_no(plan),
        "Block cache": yes_or_no(block_cache),
        "Offload": yes_or_no(offload),
        "int8": yes_or_no(lambda: not same(loaded(quantization="int8"), base)),
        "LoRA": yes_or_no(lora),
        "Compiles": compiles(),
    }
    assert found == {column: TABLE[name][column] for column in HEAD[3:]}
