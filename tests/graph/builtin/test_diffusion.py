"""The diffusion graph, whose three stages must give the same output as one engine."""

import os
import signal
import threading
from dataclasses import replace

import diffusers
import numpy as np
import psutil
import pytest
import torch
from tiny_decoders import taesd, write

from impasto import Engine, GenerationError, Graph, RequestError
from impasto.engine.open_model import open_model
from impasto.graph import Context, load_config
from impasto.graph.builtin.diffusion.client import SplitEngine
from impasto.graph.builtin.diffusion.config import PARTS
from impasto.graph.builtin.diffusion.stages import PartStage, request_to_payload, result_from_payload, to_payload
from impasto.media.image import read_image
from impasto.request import storable

import tiny
from graph_kit import pids, until, until_idle
from helpers import QUICK, STANDARD_CALL, arrays, close, same, stock, stock_pipeline
from loading import load, made, own_pipeline, write_lora
from own_code import OWN_LOOP
from tiny import controls

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")]
CPU = {"device": "cpu"}
FAMILIES = ["flux2", "sd3", "wan22-i2v", "ltx2", "stableaudio-sde", "qwenimage-edit", "glm-edit", "ddpm", "anima"]


@pytest.fixture(scope="module")
def graph():
    with Graph.load("diffusion", model_path="demo", options=CPU) as running:
        yield running


def through_stages(path, request, **options):
    """Run the three stages one after another in this process, and return the result."""
    payload = to_payload(request)
    for part in PARTS:
        stage = PartStage(str(path), part, CPU | options)
        work = stage(payload, Context("id", request, threading.Event(), None))
        try:
            while True:
                next(work)
        except StopIteration as stop:
            payload = stop.value
        finally:
            stage._engine.close()
    return payload


def test_the_output_matches_stock_diffusers(graph, folder):
    request = STANDARD_CALL | QUICK
    handle = graph.submit(request)
    assert [(chunk.stage, chunk.data["step"]) for chunk in handle] == [("denoise", step) for step in (1, 2, 3)]
    result = handle.result()
    assert same(result["images"], stock(stock_pipeline(folder("demo")), **request))
    assert result["seeds"] == [1] and result["metrics"]["denoiser_calls_computed"] == 6
    assert len({*pids(graph).values(), os.getpid()}) == 4


def test_with_a_controlnet_an_ip_adapter_and_a_textual_inversion(folder, tmp_path):
    options = dict(
        controlnet_path=str(controls.save_controlnet("sd", tmp_path / "net")),
        ip_adapter_path=str(controls.save_ip_adapter("sd", tmp_path)),
        textual_inversion_path=str(controls.save_inversion(tmp_path / "toy.bin")),
    )
    request = tiny.IMAGE | dict(prompt=controls.TOKEN, seed=1, num_inference_steps=16, speedup=2, ip_adapter_scale=0.5)
    request |= dict(control_image_path=controls.EDGES, ip_adapter_image_path=tiny.GRADIENT)
    with load(folder("sd"), **options) as engine:
        assert same(through_stages(folder("sd"), request, **options)["images"], engine.generate(**request).images)


def test_a_tiny_decoder_decodes_only_when_asked(tmp_path):
    file = str(write(taesd(8, width=8, levels=2), tmp_path / "decoder.pth"))
    with load("demo", tiny_decoder=file) as engine:
        for request in (QUICK, QUICK | dict(use_tiny_decoder=True)):
            images = through_stages("demo", request, tiny_decoder=file)["images"]
            assert close(list(map(np.asarray, images)), arrays(engine.generate(**request)))


def test_images_plans_and_batches(graph, demo):
    plan = dict(steps=8, first_loop=8, computed=[0, 1, 4, 7], version=1)
    plan["fitted_for"] = demo.processor.target(demo.processor.admit(QUICK | dict(num_inference_steps=8))).model_dump()
    variants = [
        dict(cache_plan=plan),
        dict(speedup=2, num_outputs_per_prompt=3),  # as fewer steps
        dict(speedup=2, num_inference_steps=16),
        dict(cache_backend="cache_dit"),
        dict(image_path=tiny.GRADIENT, mask_path=tiny.GRADIENT.rotate(90), strength=0.8),
        dict(seed=None),
    ]
    engine = SplitEngine(open_model(CPU | {"model_path": "demo"}), graph)
    calls = [engine.processor.admit(QUICK | dict(num_inference_steps=8) | variant) for variant in variants]
    for call, job in [(call, engine.submit_call(call)) for call in calls]:
        ours, theirs = job.result(), demo.submit_call(call).result()
        assert all(close(arrays(ours, i), arrays(theirs, i)) for i in range(len(theirs.images)))
        assert (ours.requests, ours.warnings) == (theirs.requests, theirs.warnings)
        assert ours.metrics["steps_skipped"] == theirs.metrics["steps_skipped"]
    assert max(engine.stats()["batch_sizes"]) > 1


def test_a_request_reads_its_files_once(graph, demo, tmp_path):
    files = {name: tmp_path / f"{name}.png" for name in ("image_path", "mask_path")} | {"prompt_path": tmp_path / "p"}
    tiny.GRADIENT.save(files["image_path"])
    tiny.GRADIENT.rotate(90).save(files["mask_path"])
    files["prompt_path"].write_text("a large red ring on sand")
    request = dict(seed=1, num_inference_steps=8) | {name: str(file) for name, file in files.items()}
    expected = demo.generate(**request)
    decode = psutil.Process(pids(graph)["decode"])
    decode.suspend()
    try:
        handle = graph.submit(request)
        next(iter(handle))
        for file in files.values():
            file.unlink()
    finally:
        decode.resume()
    result = handle.result()
    assert same(result["images"], arrays(expected))
    assert result["request"] == storable(expected.request)


@pytest.mark.parametrize("key", ["image", "mask"])
def test_media_files_in_diffusers_kwargs_are_read_for_the_next_process(demo, tmp_path, key):
    tiny.GRADIENT.save(file := tmp_path / "input.png")
    call = demo.processor.admit(QUICK)
    call = replace(call, asked=call.asked.but(diffusers_kwargs={key: str(file)}))
    assert request_to_payload(call)["diffusers_kwargs"] == {key: file.read_bytes()}


def test_a_bad_request_a_cancel_and_a_killed_stage(graph):
    fresh = graph.run(QUICK)["images"]
    with pytest.raises(RequestError, match="num_inference_steps"):
        graph.run(QUICK | dict(num_inference_steps=0))
    handle = graph.submit(QUICK | dict(num_inference_steps=4000))
    next(iter(handle))
    assert handle.cancel()
    until_idle(graph)
    os.kill(pids(graph)["decode"], signal.SIGKILL)
    until(lambda: graph.stats()["decode"]["restarts"])
    assert np.array_equal(graph.run(QUICK)["images"], fresh)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_pipeline(family, folder, engine):
    request = dict(seed=1, speedup=2, diffusers_kwargs=tiny.ALL_CALLS[family] | dict(num_inference_steps=6))
    expected = engine(family).generate(**request)
    assert same(
        arrays(result_from_payload(through_stages(folder(family), request), expected.request)), arrays(expected)
    )


def test_a_named_class_an_edits_shape_and_a_truncated_prompt(folder):
    options, image = dict(pipeline_class_name="StableDiffusion3Img2ImgPipeline"), tiny.GRADIENT.resize((128, 192))
    request = dict(prompt="a fox " * 20, image_path=image, num_inference_steps=2, strength=1, seed=1)
    with load(folder("sd3"), **options) as engine:
        whole = engine.generate(**request)
    result = result_from_payload(through_stages(folder("sd3"), request, **options), whole.request)
    assert result.images[0].size == (32, 48)
    assert same(arrays(result), arrays(whole))
    assert result.warnings == whole.warnings != []


def test_a_controlnet_runs_with_the_denoiser(folder, tmp_path):
    parts = own_pipeline(folder("sd")).components
    controlnet = diffusers.ControlNetModel.from_unet(parts["unet"], conditioning_embedding_out_channels=(4,) * 4)
    for weight in controlnet.parameters():  # many start at zero, which would hide its effect
        weight.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    pipe = diffusers.StableDiffusionControlNetPipeline(**parts, controlnet=controlnet, requires_safety_checker=False)
    pipe.save_pretrained(tmp_path)
    call = tiny.CALLS["sd"] | dict(image=tiny.GRADIENT)
    assert same(through_stages(tmp_path, dict(seed=1, diffusers_kwargs=call))["images"], stock(pipe, 1, **call))


def test_weightless_components_are_built_without_a_warning(folder, monkeypatch):
    logged = []
    monkeypatch.setattr(diffusers.models.modeling_utils.logger, "warning", logged.append)
    PartStage(str(folder("sd")), "encode", CPU)._engine.close()
    assert not logged


def test_each_stage_holds_only_its_own_weights(folder):
    def held(part):
        with (engine := PartStage(str(folder("ltx2")), part, CPU)._engine):
            weights = [(f"{n}.{key}", w) for n, m in engine._model.modules.items() for key, w in m.named_parameters()]
            return {name for name, weight in weights if weight.untyped_storage().nbytes() > weight.element_size()}

    encode, denoise, decode = map(held, PARTS)
    assert {name.split(".")[0] for name in denoise} == {"transformer"}
    assert {name.split(".")[0] for name in encode} == {"text_encoder", "connectors", "vae", "audio_vae"}
    assert {name.split(".")[0] for name in decode} == {"vae", "audio_vae", "vocoder"}
    assert not encode & decode


def test_load_options_go_to_the_stage_that_they_concern(folder, tmp_path):
    parts = ("unet", "text_encoder")
    file = write_lora(tmp_path / "x.safetensors", own_pipeline(folder("sd")), 0, ("to_v", "v_proj"), parts)
    options = dict(lora_path=str(file), dit_layerwise_offload=True, text_encoder_cpu_offload=True, vae_cpu_offload=True)
    with load(folder("sd"), **options) as engine:
        expected = made(engine, "sd")
    request = dict(seed=1, diffusers_kwargs=tiny.CALLS["sd"])
    assert same(through_stages(folder("sd"), request, **options)["images"], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["flux", "wan22-i2v", "ltx2", "qwenimage-edit"])
def test_stages_on_a_gpu_match_one_engine(family, device, folder):
    request = dict(seed=1, diffusers_kwargs=tiny.CALLS[family])
    with Engine.from_pretrained(folder(family), device=device) as engine:
        expected = engine.generate(**request)
    result = through_stages(folder(family), request, device=device)
    assert same(arrays(result_from_payload(result, expected.request)), arrays(expected))


def test_what_cannot_be_split_is_refused(own_model):
    path = own_model("own_split.py", OWN_LOOP, _class_name=["own_split", "Own"])
    with pytest.raises(GenerationError, match="cannot be split"):
        through_stages(path, dict(seed=1), trust_remote_code=True)
    with pytest.raises(RequestError, match="upsampler_path"):
        load_config("diffusion", model_path="demo", options={"upsampler_path": "x"})
    with pytest.raises(RequestError, match="vae_tilling"):
        load_config("diffusion", model_path="demo", options={"vae_tilling": True})


@pytest.mark.parametrize("mode", ["YCbCr", "I", "PA", "CMYK"])
def test_an_image_of_any_mode_looks_the_same_to_the_next_process(mode):
    image = tiny.GRADIENT.convert(mode)
    image.getexif()[0x0112] = 6  # EXIF orientation: rotated by 90 degrees
    assert np.array_equal(read_image(to_payload(image)), read_image(image))
