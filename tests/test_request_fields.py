"""The table of request fields, and what is derived from it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import impasto
from impasto.engine.open_model import open_model
from impasto.request import FIELDS, PLAN_FIELDS, SIZE_FIELDS, argument_media
from impasto.server.openai.bodies import AudioGeneration, ImageEdit, ImageGeneration, VideoCreation

import tiny

# Two arguments of FluxPipeline that have no request field.
NEW_ENTRIES = """
    prompt_2: str | None = FieldSpec("sampling", ALL, plan="score").field("the prompt for T5")
    style: object = FieldSpec("input", VISUAL, ("look",), ("ip_adapter_image",), media="image").field("a style image")
"""
USE_THEM = """
import asyncio, io, types
from impasto import Engine
from PIL import Image
from impasto.cli.main import _parser
from impasto.engine.open_model import open_model
from impasto.server.openai.bodies import AudioGeneration, ImageGeneration
from impasto.server.openai.job_specs import job_spec_for
from impasto.server.options import ServeOptions
from impasto.server.worker.diffusion.card import card_of
from impasto.server.worker.diffusion.inputs import ServingInputs

assert _parser("generate").parse(["--prompt-2", "b", "--style", "c.png"]) == {"prompt_2": "b", "style": "c.png"}
assert "prompt_2" in _parser("serve").fields and "style" not in _parser("serve").fields
assert "prompt_2" in AudioGeneration.model_fields and "look" not in AudioGeneration.model_fields

processor = open_model({"model_path": "demo", "device": "cpu", "prompt_2": "the default"})
card = card_of(processor.checkpoint, processor.sampling)["fields"]
assert (card["prompt_2"], card["style"]) == ("the default", None)

Image.new("L", (3, 2)).save(upload := io.BytesIO(), "PNG")
body = ImageGeneration.parse({"prompt": "a", "prompt_2": "b", "look": upload.getvalue()})
additions = types.SimpleNamespace(ids_for=lambda values: [], hold_until=lambda task, ids: None)
model = types.SimpleNamespace(options=ServeOptions(), default_loras=[], additions=additions)
spec = asyncio.run(job_spec_for(model, body, "image"))
arguments = ServingInputs(processor, {}, {}, model.options).admit(spec).arguments
assert (arguments["prompt_2"], arguments["ip_adapter_image"].mode) == ("b", "RGB")

try:
    asyncio.run(job_spec_for(model, ImageGeneration.parse({"look": "c.png"}), "image"))
except ValueError as error:
    print(error)
"""


def test_a_new_field_is_one_entry(tmp_path):
    """With no other edit it is a flag, an HTTP field and a line of the model card, and reaches the pipeline."""
    source = shutil.copytree(Path(impasto.__file__).parent, tmp_path / "impasto") / "request.py"
    head, first_field, tail = source.read_text().partition("    prompt: ")
    source.write_text(head + NEW_ENTRIES + first_field + tail)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", USE_THEM], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("look: should be an uploaded file")


def test_the_fields_that_stored_plans_depend_on():
    assert SIZE_FIELDS == ("height", "width", "num_frames", "audio_length")
    assert PLAN_FIELDS[4:] == (
        *("controlnet_conditioning_scale", "ip_adapter_scale"),
        *("strength", "guidance_scale", "guidance_scale_2", "boundary_ratio", "true_cfg_scale", "guidance_rescale"),
        *("diffusers_kwargs", "lora_path", "lora_scale", "lora_target"),
    )


@pytest.mark.parametrize(
    ("route", "body"),
    [("image", ImageGeneration), ("edit", ImageEdit), ("video", VideoCreation), ("audio", AudioGeneration)],
)
def test_a_body_has_exactly_the_fields_that_the_table_gives_its_route(route, body):
    for name, spec in FIELDS.items():
        names = spec.http_names if spec.routes else [name]
        assert (route in spec.routes) == any(each in body.model_fields for each in names), name


@pytest.mark.parametrize(
    ("name", "kind"),
    [("last_image", "image"), ("references", "image"), ("control_mask", "mask"), ("image_embeds", None)],
)
def test_an_arguments_name_gives_its_kind_of_media(name, kind):
    assert argument_media(name) == kind


def test_text_under_such_a_name_reaches_a_models_own_code_as_it_is(monkeypatch):
    processor = open_model({"model_path": "demo", "device": "cpu"})
    signature, extras = processor.admit(dict(prompt="a")).signature, dict(references=["text"], loss_mask="auto")
    monkeypatch.setattr(signature.pipeline_class, "__module__", "the_models_own_code")
    monkeypatch.setattr(signature, "defaults", signature.defaults | dict.fromkeys(extras))
    assert extras.items() <= processor.admit(dict(prompt="a", diffusers_kwargs=extras)).arguments.items()


def test_a_mask_among_the_extras_is_decoded_like_an_image(monkeypatch, tmp_path):
    processor = open_model(dict(model_path="demo", device="cpu"))
    monkeypatch.setitem(processor.admit(dict(prompt="a")).signature.defaults, "control_mask", None)
    tiny.GRADIENT.save(file := tmp_path / "mask.png")
    extras = dict(control_mask=file.read_bytes(), ip_adapter_image=[file])
    arguments = processor.admit(dict(prompt="a", diffusers_kwargs=extras)).arguments
    assert isinstance(arguments["control_mask"], Image.Image)
    assert (arguments["control_mask"].mode, arguments["ip_adapter_image"][0].mode) == ("L", "RGB")


def test_the_data_types_leave_the_environment_alone():
    code = "import os; old = dict(os.environ); from impasto import Request, Result; print(old == dict(os.environ))"
    env = {name: value for name, value in os.environ.items() if name not in ("LOCAL_KERNELS", "USE_HUB_KERNELS")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "True\n"
