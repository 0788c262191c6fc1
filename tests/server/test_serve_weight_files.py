"""The paths of weight files are recorded in a PNG from `generate`, and hidden from a server's clients."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from impasto.engine.open_model import open_model
from impasto.media.record import PNG_KEY
from impasto.request import NOT_STORED
from impasto.server.protocol import JobSpec
from impasto.server.worker.diffusion.redaction import Redactor

from helpers import PROMPT
from serving import Server, image_of


@pytest.fixture(scope="module")
def files(folder, tmp_path_factory):
    private = tmp_path_factory.mktemp("weights") / "my secret models"
    base = shutil.copytree(folder("demo"), private / "base")
    names = dict(model_path="transformer", text_encoder_path="text_encoder_2", vae_path="vae")
    options = {"base_model": str(base), "text_encoder_quantization": "int8"}
    for option, name in names.items():
        options[option] = str(shutil.copy(next((base / name).glob("*.safetensors")), private / f"{name}.safetensors"))
    flags = [word for option, value in options.items() for word in (f"--{option}", value)]
    return SimpleNamespace(options=options, flags=flags)


def test_a_png_names_the_files_and_reproduces_itself(files, cli):
    size = ("--height", 64, "--width", 64, "--max-sequence-length", 8, "--num-inference-steps", 2)
    run = cli("generate", *files.flags, *size, "--device", "cpu", "--prompt", PROMPT, "--output-file-path", "a.png")
    assert run.status == 0, run.err
    record = json.loads(Image.open("a.png").info[PNG_KEY])
    assert {option: np.ravel(record[option]).item() for option in files.options} == files.options
    assert cli("generate", "--config", "a.png", "--device", "cpu", "--output-file-path", "b.png").status == 0
    assert np.array_equal(Image.open("a.png"), Image.open("b.png"))


def test_a_client_sees_no_path(files, tmp_path):
    size = dict(height=64, width=64, max_sequence_length=8, num_inference_steps=2)
    with Server(tmp_path, *files.flags, "--warmup-request", json.dumps(size)) as server:
        reply = server.client.images.generate(prompt=PROMPT, extra_body=size)
        models = server.http.get("/v1/models")
    text = image_of(reply.data[0]).info[PNG_KEY]
    assert "secret" not in text + models.text + reply.model_dump_json()
    assert models.json()["data"][0]["id"] == "transformer.safetensors"
    record = json.loads(text)
    assert {record[option] for option in ("model_path", "base_model", "text_encoder_path", "vae_path")} == {NOT_STORED}
    assert record["text_encoder_quantization"] == "int8"


@pytest.mark.parametrize("public_base", [False, True])
def test_paths_with_spaces_are_removed_from_messages(public_base, files):
    options = files.options | ({"base_model": "demo"} if public_base else {})
    redactor = Redactor("public", open_model(options).checkpoint, options)
    message = redactor.warning(f"cannot read {' or '.join(options.values())}", JobSpec("image", {}))
    assert "secret" not in message and "public" in message
    record = redactor.record(options)
    assert (record["model_path"], record["base_model"]) == (NOT_STORED, "demo" if public_base else NOT_STORED)
