"""Tests of what loading downloads from the hub, which here is a mock server on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from PIL import Image
from tiny_decoders import taesd

import original_names
from helpers import GENERATE, QUICK, STANDARD_CALL, same, stock
from loading import own_pipeline
from tiny import controls
from weight_files import write

pytestmark = pytest.mark.long

COMMIT = "a" * 40


@contextmanager
def hub(repositories):
    """Serve folders by their hub ids. Yield the server's address and the list of the files that were downloaded."""
    downloaded = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            if found := re.fullmatch(r"/api/models/([^/]+/[^/]+)(/tree)?(/.*)?", path):
                root = repositories[found[1]]
                sizes = {str(f.relative_to(root)): f.stat().st_size for f in root.rglob("*") if f.is_file()}
                tree = [dict(type="file", path=name, size=size, oid=COMMIT) for name, size in sizes.items()]
                siblings = [dict(rfilename=name, size=size) for name, size in sizes.items()]
                self.reply(json.dumps(tree if found[2] else dict(id=found[1], sha=COMMIT, siblings=siblings)).encode())
            elif (found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", path)) and (
                file := repositories[found[1]] / found[2]
            ).is_file():
                downloaded.extend([found[2]] if self.command == "GET" else [])
                self.reply(file.read_bytes())
            else:
                self.reply(b"", 404, {"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def reply(self, body, status=200, headers=None):
            self.send_response(status)
            known = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
            for name, value in (known | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloaded
        finally:
            server.shutdown()


@pytest.mark.parametrize("words", [["generate", "--prompt=a"], ["info"]])
def test_a_mistyped_path_is_not_blamed_on_the_base_model(words, tmp_path):
    file = "models/diffusion_models/x.safetensors"
    with hub({"models/diffusion_models": tmp_path}) as (address, _):
        settings = dict(HF_ENDPOINT=address, HF_HOME=str(tmp_path), HF_HUB_OFFLINE="0")
        command = [sys.executable, "-m", "impasto", *words, "demo", "--transformer-weights-path", file]
        run = subprocess.run(command, env=os.environ | settings, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1 and f"error: {file} is no file here, and cannot be had from the hub" in run.stderr


def test_replaced_components_are_not_downloaded_and_a_variant_is_found(folder, tmp_path):
    pipe, base, files = own_pipeline(folder("demo")), tmp_path / "base", tmp_path / "files"
    own_pipeline(folder("demo")).to(torch.float16).save_pretrained(base, variant="fp16")
    files.mkdir()
    pipe.transformer.proj_out.weight.data *= 0.5
    write(files / "denoiser.safetensors", original_names.FLUX(pipe.transformer.state_dict()))
    write(files / "other.safetensors", {"x": torch.zeros(1)})
    write(files / "clip_l.safetensors", pipe.text_encoder.state_dict())
    call = STANDARD_CALL | QUICK
    flags = [f"--{name}={value}" for name, value in call.items()]
    flags += ["--transformer-weights-path", "someone/files/denoiser.safetensors"]
    flags += ["--text-encoder-path", "someone/files/clip_l.safetensors", "--device=cpu", "--output-file-path=x.png"]
    with hub({"someone/base": base, "someone/files": files}) as (address, downloaded):
        settings = dict(HF_ENDPOINT=address, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path / "hub"))
        command = [sys.executable, "-m", "impasto", "generate", "someone/base", *flags]
        subprocess.run(command, env=os.environ | settings | {"HF_HUB_OFFLINE": "0"}, cwd=tmp_path, check=True)
    assert sorted(name for name in downloaded if name.endswith(".safetensors")) == [
        "clip_l.safetensors",
        "denoiser.safetensors",
        "text_encoder_2/model.fp16.safetensors",
        "vae/diffusion_pytorch_model.fp16.safetensors",
    ]
    assert same([Image.open(tmp_path / "x.png")], stock(pipe, **call))


def test_of_attachments_only_the_files_that_are_used_are_downloaded(folder, tmp_path):
    net, adapters, concept = (tmp_path / name for name in ("net", "adapters", "concept"))
    controls.controlnet("sd").save_pretrained(net, variant="fp16")
    controls.save_ip_adapter("sd", adapters / "models", name="other.bin")
    (adapters / "sdxl_models").mkdir()
    controls.save_ip_adapter("sd", adapters / "models").rename(adapters / "sdxl_models/vit-h.safetensors")
    concept.mkdir()
    for name in ("learned_embeds.bin", "learned_embeds.safetensors"):
        controls.save_inversion(concept / name)
    with hub({"someone/net": net, "someone/adapters": adapters, "someone/concept": concept}) as (address, downloaded):
        settings = dict(HF_ENDPOINT=address, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path / "hub"))
        command = [sys.executable, "-m", "impasto", "generate", folder("sd"), "--prompt=a", "--num-inference-steps=2"]
        command += ["--controlnet-path=someone/net", "--textual-inversion-path=someone/concept"]
        command += ["--ip-adapter-path=someone/adapters/sdxl_models/vit-h.safetensors"]
        for offline in ("0", "1"):
            subprocess.run(command, env=os.environ | settings | {"HF_HUB_OFFLINE": offline}, cwd=tmp_path, check=True)
    assert sorted(name for name in downloaded if not name.endswith(".json")) == [
        "diffusion_pytorch_model.fp16.safetensors",
        "learned_embeds.safetensors",
        "models/image_encoder/model.safetensors",
        "sdxl_models/vit-h.safetensors",
    ]


def test_of_a_tiny_decoders_repository_only_its_own_file_is_downloaded(tmp_path):
    (files := tmp_path / "files").mkdir()
    write(files / "small.safetensors", taesd(8, width=8, levels=2))
    write(files / "large.safetensors", {"x": torch.zeros(1)})
    with hub({"someone/small": files}) as (address, downloaded):
        settings = dict(HF_ENDPOINT=address, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path / "hub"))
        command = [sys.executable, "-m", "impasto", *map(str, GENERATE), "--prompt=a", "--use-tiny-decoder"]
        command += ["--tiny-decoder", "someone/small"]
        subprocess.run(command, env=os.environ | settings | {"HF_HUB_OFFLINE": "0"}, cwd=tmp_path, check=True)
    assert downloaded == ["small.safetensors"]
