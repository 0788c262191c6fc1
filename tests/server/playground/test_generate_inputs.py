"""The inputs that the playground's form takes from a model's card, in headless Chromium."""

import io
import json
import re

import diffusers as D
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from helpers import psnr, stock
from loading import own_pipeline
from playground_page import frames_of, visit
from serving import Server, png
from tiny import conditioned, controls

pytestmark = pytest.mark.long

PICTURES = conditioned.frames(2, seed=1)
ENDLESS = 4000  # steps


def test_control_and_ip_adapter_images_with_their_scales_and_a_scheduler(browser, folder, tmp_path):
    nets = [controls.save_controlnet("sd", tmp_path / f"net{seed}", seed) for seed in (1, 2)]
    adapter, hints = controls.save_ip_adapter("sd", tmp_path), [controls.EDGES, PICTURES[1].resize((64, 64))]
    flags = ["--controlnet-path", *nets, "--ip-adapter-path", adapter, "--width", 64, "--height", 64]
    with Server(tmp_path, folder("sd"), *flags, "--num-inference-steps", 3) as server, visit(browser, server) as page:
        page.refusals = "400"
        page.fill({"Prompt": "a fox", "Seed": 1})
        expect(page.field("Control scale")).to_be_hidden()
        page.choose("Control image", png(hints[0]))
        page.press("Generate")
        words = re.compile("as many images as the server has ControlNets, which is 2, not 1")
        expect(page.field("Control image")).to_have_accessible_description(words)
        page.choose("Control image", png(hints[1]))
        page.choose("IP-Adapter image", png(PICTURES[0]))
        page.more()
        page.field("Scheduler").select_option("heun")
        page.fill({"Control scale": "0.8 0.3", "IP-Adapter scale": 0.5})
        found = page.pixels(page.run()[0])

    loaded = [controls.controlnet("sd", seed) for seed in (1, 2)]
    pipe = D.StableDiffusionControlNetPipeline.from_pipe(own_pipeline(folder("sd")), controlnet=loaded)
    controls.load_ip_adapter(pipe, adapter).set_ip_adapter_scale(0.5)
    pipe.scheduler = D.HeunDiscreteScheduler.from_config(pipe.scheduler.config)
    media = dict(image=hints, ip_adapter_image=PICTURES[0], controlnet_conditioning_scale=[0.8, 0.3])
    (expected,) = stock(pipe, 1, prompt="a fox", num_inference_steps=3, **media)
    assert psnr(found, expected) > 55


def test_a_video_with_a_mask_and_several_reference_images(browser, tmp_path):
    model = conditioned.build("wan-vace", tmp_path / "model")
    clip = conditioned.save_video(tmp_path / "clip.mov", conditioned.frames(5)).read_bytes()
    mask = Image.new("L", (32, 32))
    mask.paste(255, (0, 0, 16, 32))
    flags = ["--width", 32, "--height", 32, "--num-frames", 5, "--max-sequence-length", 32, "--num-inference-steps", 2]
    with Server(tmp_path, model, *flags) as server, visit(browser, server) as page:
        page.refusals = "400"
        page.fill({"Prompt": "a fox", "Seed": 1})
        page.choose("Input video", clip, "video/quicktime")
        page.choose("Mask", png(mask))
        page.choose("Reference images", b"not an image")
        page.press("Generate")
        expect(page.field("Reference images")).to_have_accessible_description(re.compile("^This is not an image"))
        page.press("Remove file.png", page.tab.locator(".field", has=page.field("Reference images")))
        for picture in PICTURES:
            page.choose("Reference images", png(picture))
        found = page.download(page.run()[0])
        files = [("video", clip), ("mask", png(mask))]
        files += [("diffusers_kwargs[reference_images][]", png(picture)) for picture in PICTURES]
        expected = server.http.post("/v1/videos/sync", data={"prompt": "a fox", "seed": 1}, files=files)
    assert np.array_equal(frames_of(found), frames_of(io.BytesIO(expected.raise_for_status().content)))


def test_a_last_frame_and_conditions_on_two_models_whose_runs_go_on(browser, folder, tmp_path):
    clip = {"width": 32, "height": 32, "max_sequence_length": 32, "num_inference_steps": 2, "max_steps": ENDLESS}
    models = {
        "wan": clip | {"model_path": str(folder("wan22-i2v")), "num_frames": 5},
        "ltx": clip | {"model_path": str(conditioned.build("ltx-condition", tmp_path / "ltx")), "num_frames": 9},
    }
    (file := tmp_path / "models.yaml").write_text(json.dumps({"models": models}))
    first, last = map(png, PICTURES)
    with Server(tmp_path, "--models", file) as server, visit(browser, server) as page:

        def from_api(model, files):
            reply = server.http.post("/v1/videos/sync", data={"model": model, "prompt": "a", "seed": 1}, files=files)
            return frames_of(io.BytesIO(reply.raise_for_status().content))

        page.fill({"Prompt": "a", "Seed": 1})
        page.choose("Input image", first)
        page.choose("Last frame", last)
        found = frames_of(page.download(page.run()[0]))
        assert np.array_equal(found, from_api("wan", {"input_reference": first, "diffusers_kwargs[last_image]": last}))
        assert not np.array_equal(found, from_api("wan", {"input_reference": first}))

        page.fill({"Steps": ENDLESS})
        page.press("Generate")
        page.tab.get_by_role("radio", name="ltx").check()
        expect(page.field("Steps")).to_have_value("")
        expect(page.gallery).to_be_hidden()
        page.tab.keyboard.press("Escape")  # which is for the panel on show
        page.tab.get_by_role("radio", name="wan").check()
        reached = page.viewer.get_by_text(re.compile(f"of {ENDLESS}$"))
        expect(reached).not_to_have_text(reached.inner_text())
        page.tab.keyboard.press("Escape")
        expect(page.message).to_have_text("Cancelled.")

        page.tab.get_by_role("radio", name="ltx").check()
        page.fill({"Prompt": "a", "Seed": 1})
        page.choose("Conditions", first)
        found = frames_of(page.download(page.run()[0]))
        assert np.array_equal(found, from_api("ltx", {"diffusers_kwargs[conditions][]": first}))
        assert not np.array_equal(found, from_api("ltx", {"diffusers_kwargs[conditions][]": last}))


def test_input_audio_and_the_result_are_kept(browser, folder, tmp_path):
    conditioned.save_sound(hum := tmp_path / "hum.wav")
    flags = ["--audio-length", 1, "--num-inference-steps", 2]
    with Server(tmp_path, folder("stableaudio"), *flags) as server, visit(browser, server) as page:
        page.fill({"Prompt": "rain", "Seed": 1})
        page.choose("Input audio", hum.read_bytes(), "audio/wav")
        page.run()
        page.tab.reload()
        expect(page.tab.locator(".files audio")).to_be_visible()
        data = {"input": "rain", "seed": 1}
        with_hum = server.http.post("/v1/audio/generate", data=data, files={"audio": hum.read_bytes()}).content
        assert page.download(page.tiles).read() == with_hum != server.http.post("/v1/audio/generate", json=data).content

        page.tab.route("**/generate", lambda route: None)  # so that the job cannot end
        page.press("Generate")
        expect(page.viewer).to_contain_text("Waiting")
        with page.tab.expect_event("dialog") as asked:
            page.tab.evaluate("setTimeout(() => location.reload())")
        assert asked.value.type == "beforeunload"  # since the server stores no audio jobs
        asked.value.dismiss()
        page.press("Cancel")
        expect(page.message).to_have_text("Cancelled.")
