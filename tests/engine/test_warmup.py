"""The warm-up of pipelines that need inputs, and the error for a request that lacks one."""

import diffusers as D
import pytest
import torch

from impasto import Engine
from impasto.engine.open_model import open_model
from impasto.engine.warmup import Warmup
from impasto.errors import GenerationError, RequestError

import tiny
from helpers import stock_pipeline
from tiny import conditioned, controls

CALL = dict(prompt="a red fox", num_inference_steps=2)


def check_picture(picture):
    if not hasattr(picture, "size"):
        raise ValueError("wrong format")


class Sketch(D.StableDiffusionPipeline):
    """Nothing in its name or its signature says what it needs. `fault` chooses how it fails."""

    fault = None

    def __call__(self, prompt=None, ip_adapter_image=None, image=None, style_embeds=None, **rest):
        if self.fault == "attribute":
            rest["width"] = image.width
        elif self.fault == "helper":
            check_picture(image)
        elif self.fault == "unbound":
            if image is not None:
                width = image.width
            rest["width"] = width
        elif self.fault == "message" and image is None:
            raise ValueError("Required input 'image' is missing")
        elif self.fault == "tensor":
            len(style_embeds)
        elif self.fault == "prompt" and (len(prompt) < 8 or (image is not None and image.width < 8)):
            raise ValueError("the prompt is too short")
        elif self.fault == "broken":
            torch.ones(2) @ torch.ones(3)
        return super().__call__(prompt, **rest)


@pytest.fixture
def sketch(folder, monkeypatch):
    def load(fault, **options):
        monkeypatch.setattr(Sketch, "fault", fault)
        return Engine.from_pipeline(Sketch(**stock_pipeline(folder("sd")).components), **options)

    return load


@pytest.mark.parametrize("fault", ["attribute", "helper", "unbound", "message"])
def test_an_input_that_only_running_shows_to_be_needed(sketch, fault, caplog):
    with sketch(fault, warmup_request={}) as engine:
        assert engine.needed_inputs == ["image_path"] and "no warm-up" not in caplog.text
        with pytest.raises(RequestError, match="is required by Sketch") as caught:
            engine.generate(**CALL)
        assert caught.value.field == "image_path"
        assert engine.generate(**CALL, image_path=tiny.GRADIENT).images


@pytest.mark.parametrize("warmup", [{}, {"height": 32}])
def test_an_input_that_cannot_be_made_up(sketch, warmup, caplog):
    with sketch("tensor", warmup_request=warmup) as engine:
        assert "no warm-up" in caplog.text
        with pytest.raises(RequestError, match="give style_embeds there"):
            engine.generate(**CALL)


def test_a_refusal_stops_only_a_warm_up_that_was_asked_for(sketch, caplog):
    with sketch("prompt", warmup_request={}) as engine:
        assert "no warm-up" in caplog.text and not engine.needed_inputs
        assert engine.generate(**CALL).images
    with pytest.raises(RequestError, match="too short"):
        sketch("prompt", warmup_request={"prompt": "a"})


def test_a_broken_model_or_a_bad_default_stops_the_default_warm_up(sketch):
    with pytest.raises(GenerationError, match="RuntimeError"):
        sketch("broken", warmup_request={})
    with pytest.raises(RequestError, match="divisible by 8"):
        sketch(None, warmup_request={}, height=33, width=32)


def test_the_request_is_completed_and_a_low_strength_leaves_a_step(tmp_path, caplog):
    options = dict(strength=0.3, warmup_request={"height": 32, "width": 32, "max_sequence_length": 32})
    with Engine.from_pretrained(conditioned.build("wan-v2v", tmp_path), device="cpu", **options) as engine:
        assert engine.needed_inputs == ["video_path"] and "no warm-up" not in caplog.text
        assert engine.stats()["batch_sizes"]


def test_attached_controlnets_are_warmed_up(folder, tmp_path, caplog):
    nets = [controls.save_controlnet("sd", tmp_path / str(seed), seed) for seed in (1, 2)]
    processor = open_model(dict(model_path=folder("sd"), device="cpu", controlnet_path=nets, warmup_request={}))
    assert len(Warmup(processor).run(lambda request: None).arguments["image"]) == 2
    with Engine(processor) as engine:
        assert "no warm-up" not in caplog.text and not engine.needed_inputs


def test_the_plain_model_is_warmed_up_if_its_controlnet_cannot_be(folder, tmp_path, caplog):
    net = controls.save_controlnet("sd", tmp_path)
    processor = open_model(dict(model_path=folder("sd"), device="cpu", controlnet_path=net, warmup_request={}))

    def crash(request, is_broken=False):
        if is_broken or "image" in request.arguments:
            raise GenerationError(f"{request.signature.name} failed (RuntimeError: shapes)")

    assert Warmup(processor).run(crash).signature.name == "StableDiffusionPipeline"
    assert "ControlNets are not warmed up" in caplog.text
    with pytest.raises(GenerationError, match="StableDiffusionPipeline failed"):
        Warmup(processor).run(lambda request: crash(request, is_broken=True))
