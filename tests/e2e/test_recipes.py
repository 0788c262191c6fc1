"""Follows the README, the tutorial and each recipe, with tiny models under the published names and at small sizes."""

import base64
import io
import json
import re
from contextlib import closing
from pathlib import Path

import av
import diffusers
import numpy as np
import pytest
import stand_ins
import torch
from manual import GUIDES, Reader
from PIL import Image
from standardwebhooks import Webhook
from tiny_decoders import taehv
from webhook_receiver import webhook_receiver

import real_size
from graph_server import GraphServer, listen
from helpers import PROMPT, ROOT, STANDARD_CALL, blocks, psnr, same, stock, stock_pipeline
from loading import own_pipeline
from serving import finished, wait_for
from tiny import controls
from weight_files import bytes_of, read, write

pytestmark = pytest.mark.long

SMALL = {r"(?<!\d)(1024|832|512|480)(?!\d)": "64"}
Z_IMAGE = "Tongyi-MAI/Z-Image-Turbo"
TURBO_CALL = dict(height=64, width=64, num_inference_steps=8, guidance_scale=0.0)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return stand_ins.OfflineHub(tmp_path / "hub", monkeypatch)


@pytest.fixture
def reader(hub, cli, capsys):
    with closing(Reader(cli, capsys)) as reader:
        yield reader


@pytest.fixture
def short_tuning(tmp_path_factory, monkeypatch):
    """Return the change that tunes on fewer seeds. The README and the tutorial share their tuning's runs."""
    monkeypatch.setenv("IMPASTO_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "guides-cache"))
    return {"impasto tune demo": "impasto tune demo --num-outputs-per-prompt 2"}


def pixels(file):
    return np.asarray(Image.open(file))


def frames(file):
    with av.open(file) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def test_each_guide_has_a_test():
    names = {"test_" + page.stem.lower().replace("-", "_") for page in GUIDES}
    assert names <= globals().keys()


def test_a_name_with_no_stand_in_fails(reader):
    with pytest.raises(AssertionError, match=f"cannot load the model {Z_IMAGE}"):
        reader.follow("docs/recipes/overnight-batch.md")


def test_readme(reader, short_tuning, folder):
    reader.follow("README.md", short_tuning)
    exact = stock(stock_pipeline(folder("demo")), 1, prompt=PROMPT, **STANDARD_CALL)
    assert pixels("ring.png").shape == (64, 64, 3)
    assert same([pixels("image.png")], exact)
    assert 40 < psnr(pixels("fast.png"), exact[0]) < 100
    assert "<title>" in reader.server.http.get("/").text
    assert reader.server.client.images.generate(prompt=PROMPT, quality="low").denoiser_calls_computed == 20


def test_tutorial(reader, short_tuning, folder):
    reader.follow("docs/tutorial.md", short_tuning)
    pipe = stock_pipeline(folder("demo"))
    (exact,) = stock(pipe, 1, prompt=PROMPT, **STANDARD_CALL)
    (ten_steps,) = stock(pipe, 1, prompt=PROMPT, **STANDARD_CALL | {"num_inference_steps": 10})
    assert same([pixels("exact.png")], [exact])
    *unfitted, tuned = map(int, re.findall(r"(?:about|gives)\s(\d+)\sdB", (ROOT / "docs/tutorial.md").read_text()))
    assert [psnr(pixels("fast.png"), exact), psnr(ten_steps, exact)] == pytest.approx(unfitted, abs=1)
    assert tuned - 1 < psnr(pixels("tuned.png"), exact) < 100  # this tuning has other seeds than the page's
    assert psnr(pixels("served.png"), pixels("tuned.png")) > 65
    assert "data:image" in Path("plan.html").read_text()


def test_diffusers_script(reader, hub, folder):
    hub.add("black-forest-labs/FLUX.1-dev", folder("flux"))
    changes = {
        '"cuda"': '"cpu"',
        "bfloat16": "float32",
        "num_inference_steps=28": "num_inference_steps=28, max_sequence_length=32",
        'output="plan.json"': 'output="plan.json", num_outputs_per_prompt=1',
    }
    reader.follow("docs/recipes/diffusers-script.md", SMALL | changes)
    call = dict(prompt="a fox in snow", height=64, width=64, num_inference_steps=28, max_sequence_length=32)
    (exact,) = stock(stock_pipeline(folder("flux")), 1, **call)
    assert same([pixels("exact.png")], [exact])
    assert 30 < psnr(pixels("fast.png"), exact) < psnr(pixels("tuned.png"), exact) < 100


def test_comfyui_files(reader, hub, folder):
    base = hub.add(Z_IMAGE, folder("zimage"))
    pipe = stand_ins.z_image_files(base, "ComfyUI/models")
    for file in base.rglob("*.safetensors"):  # the recipe says that these are not needed
        file.unlink()
    reader.follow("docs/recipes/comfyui-files.md", SMALL)
    for seed, file in enumerate(["fox.png", "another.png"], 1):
        (expected,) = stock(pipe, seed, prompt="Pixel art style. A fox in snow", **TURBO_CALL)
        assert psnr(pixels(file), expected) > 40  # int8 also rounds the activations


@pytest.mark.gpu
def test_16_gb_card(simulated_gpu, reader, hub, folder, tmp_path):
    """`info` reads the real model's configs. The GPU then holds half of a tiny model that has a wider denoiser."""
    pipe, base = own_pipeline(folder("qwenimage")), hub.repository("Qwen/Qwen-Image")
    pipe.transformer = type(pipe.transformer).from_config(pipe.transformer.config, num_attention_heads=16, num_layers=8)
    pipe.to(torch.bfloat16).save_pretrained(base)
    stand_ins.qwen_image_files(base, hub.repository("Comfy-Org/Qwen-Image_ComfyUI") / "split_files")
    call = dict(prompt="a shop sign that says OPEN", negative_prompt=" ", height=64, width=64, num_inference_steps=2)
    (exact,) = stock(pipe, 1, **call)

    reader.device, simulated_gpu.capacity = "cuda", simulated_gpu.used + bytes_of(pipe.transformer) // 2
    configs = real_size.write_configs("Qwen-Image", tmp_path)
    changes = {"info Qwen/Qwen-Image": f"info {configs}", "steps 50": "steps 2"}
    reader.follow("docs/recipes/16-gb-card.md", {"--width 1024 --height 1024": "--width 64 --height 64"} | changes)
    (estimate,) = blocks("docs/recipes/16-gb-card.md", "text")
    assert " ".join(estimate.split()) in " ".join(reader.output.split())  # with its figures
    assert reader.output.count("--dit-layerwise-offload") == 3
    assert psnr(pixels("sign.png"), exact) > 45
    assert 30 < psnr(pixels("sign-fp8.png"), pixels("sign.png")) < 100


def test_4_step_video(reader, hub, folder, cli):
    base = hub.add("Wan-AI/Wan2.2-T2V-A14B-Diffusers", folder("wan22"))
    pipe = stand_ins.wan22_files(base, hub.repository("Comfy-Org/Wan_2.2_ComfyUI_Repackaged") / "split_files")
    write(hub.repository("lightx2v/Autoencoders") / "lighttaew2_1.safetensors", taehv(4, widths=(8, 8, 8, 8)))
    reader.follow("docs/recipes/4-step-video.md", SMALL | {"frames 81": "frames 9"})
    assert "warning" not in reader.output, reader.output

    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, flow_shift=5.0)
    call = dict(prompt="a fox runs through snow", height=64, width=64, num_frames=9, num_inference_steps=4)
    expected = pipe(**call, guidance_scale=1.0, output_type="latent", generator=torch.Generator().manual_seed(1)).frames
    # An MP4 is too lossy to show that each file went to its own transformer, so repeat the request for its latents.
    flags = ["--diffusers-kwargs", '{"output_type": "latent"}', "--output-file-path=fox.safetensors", "--device=cpu"]
    run = cli("generate", "--config=fox.mp4", *flags)
    assert run.status == 0, run.err
    torch.testing.assert_close(read("fox.safetensors")["latents"], expected, atol=1e-3, rtol=0)
    fox, draft, int8 = (frames(f"{name}.mp4") for name in ("fox", "draft", "int8"))
    assert fox.shape == draft.shape == int8.shape == (9, 64, 64, 3)
    assert psnr(draft, fox) < 30 < psnr(draft, int8) < 100  # the tiny decoder is random


def test_controlnet(reader, hub, folder):
    base = hub.add("stabilityai/stable-diffusion-xl-base-1.0", folder("sdxl"))
    controls.save_controlnet("sdxl", hub.repository("diffusers/controlnet-canny-sdxl-1.0"))
    Image.open(ROOT / "docs/images/demo.png").convert("RGB").save("photo.jpg")
    reader.follow("docs/recipes/controlnet.md", SMALL)
    assert 0.01 < np.mean(pixels("edges.png") == 255) < 0.5

    pipe = diffusers.StableDiffusionXLControlNetPipeline.from_pretrained(base, controlnet=controls.controlnet("sdxl"))
    call = dict(prompt="a watercolour painting", image=Image.open("edges.png").convert("RGB"), num_inference_steps=30)
    (painting,) = stock(pipe, 1, **call, controlnet_conditioning_scale=0.6)
    assert same([pixels("painting.png")], [painting])
    assert psnr(pixels("free.png"), painting) < psnr(pixels("fast.png"), painting) < 100


def test_overnight_batch(reader, hub, folder):
    pipe = stock_pipeline(hub.add(Z_IMAGE, folder("zimage")))
    reader.follow("docs/recipes/overnight-batch.md", SMALL)
    kettle, teapot, lamp = map(json.loads, Path("shots/manifest.jsonl").read_text().splitlines())
    assert [Image.open(Path("shots", file)).format for file in teapot["files"]] == ["WEBP"] * 3
    for row, prompt in [(kettle, "a red kettle on a white table"), (lamp, "a desk lamp at night")]:
        (expected,) = stock(pipe, row["seeds"][0], prompt=prompt, **TURBO_CALL)
        assert psnr(pixels(Path("shots", row["files"][0])), expected) > 65


def test_open_webui(reader, hub, folder, tmp_path):
    hub.add(Z_IMAGE, folder("zimage"))
    GraphServer(tmp_path)  # writes the echo graph, which stands in for the voice graph
    changes = {"graph: voice": "graph: echo_graph.yaml", r"\[dall-e-2\]": "[dall-e-2]\n    height: 64\n    width: 64"}
    reader.follow("docs/recipes/open-webui.md", SMALL | changes)
    (entry,) = json.loads(Path("reply.json").read_text())["data"]
    (expected,) = stock(stock_pipeline(folder("zimage")), entry["seed"], prompt="a fox in snow", **TURBO_CALL)
    assert psnr(pixels(io.BytesIO(base64.b64decode(entry["b64_json"]))), expected) > 65
    assert listen(Path("hello.mp3").read_bytes())[0] == "mp3"


def test_production(reader, hub, folder):
    hub.add(Z_IMAGE, folder("zimage"))
    hub.add("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", folder("wan21"))
    with webhook_receiver() as app:
        changes = {"https://app.example.com": app.url, "app.example.com": app.host, "frames: 81": "frames: 5"}
        reader.follow("docs/recipes/production.md", SMALL | changes | {"/var/lib/impasto/state": "state"})
        (call,) = wait_for(lambda: app.calls, "the webhook")
    secrets = dict(line.split("=", 1) for line in Path("secrets.env").read_text().split())
    event = Webhook(secrets["APP_SECRET"]).verify(call.body, call.headers)
    assert event["type"] == "video.completed"
    assert '"status":"ok"' in reader.output and '"data":[]' in reader.output

    http = reader.server.http
    http.headers["Authorization"] = f"Bearer {secrets['APP_KEY']}"
    assert finished(reader.server, event["data"]["id"])["denoiser_calls_computed"] == 32
    assert frames(io.BytesIO(http.get(f"/v1/videos/{event['data']['id']}/content").content)).shape == (5, 64, 64, 3)
    assert http.post("/v1/images/generations", json={"model": "image", "prompt": "a fox"}).json()["size"] == "64x64"
    http.headers["Authorization"] = f"Bearer {secrets['OPS_KEY']}"
    alerts = re.findall(r"`(impasto_\w+)`", (ROOT / "docs/recipes/production.md").read_text())
    assert alerts and all(f"\n{name}{{" in http.get("/metrics").text for name in alerts)
