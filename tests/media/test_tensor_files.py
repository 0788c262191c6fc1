"""Tensors load from .safetensors and .npy files, and never from a pickle. Latents are saved as the former."""

import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save

from impasto import RequestError
from impasto.media.budget import Budget
from impasto.media.sniff import kind_of
from impasto.media.tensors import read_tensor

from helpers import GENERATE, PROMPT, QUICK, arrays, error_line, same

VALUES = torch.arange(6.0).reshape(2, 3)


def written(write, value):
    write(file := io.BytesIO(), value)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (save({"any": VALUES.bfloat16()}), torch.bfloat16),
        (save({"audio_latents": -VALUES, "latents": VALUES}), torch.float32),
        (written(np.save, VALUES.half().numpy()), torch.float16),
        (written(np.save, np.asfortranarray(VALUES.numpy().astype(">f8"))), torch.float64),
    ],
    ids=["one", "by name", "npy", "big-endian columns"],
)
def test_a_tensor_keeps_its_values_and_type(data, dtype, tmp_path):
    (path := tmp_path / "file").write_bytes(data)
    for source in (data, path):
        tensor = read_tensor(source, "diffusers_kwargs.latents")
        assert tensor.dtype == dtype and torch.equal(tensor.float(), VALUES)
    assert kind_of(data) == "tensor"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps(VALUES), "is a pickle"),
        (written(lambda file, value: torch.save(value, file), VALUES), "is a pickle"),
        (written(np.save, np.array([print])), "objects or text"),
        (save({"a": VALUES, "b": -VALUES}), "holds a, b; give a file with one tensor, or with one named latents"),
        (save({"a": VALUES})[:-1], "cannot be read"),
        (written(np.save, VALUES.numpy()).replace(b"(2, 3), }" + b" " * 11, b"(2, 300000000000), }"), "shorter than"),
        (b"words", "is not a tensor"),
    ],
    ids=["pickle", "torch", "objects", "several", "truncated", "wrong shape", "text"],
)
def test_a_bad_file_is_refused(data, message):
    with pytest.raises(RequestError, match=f"^latents: .*{message}"):
        read_tensor(data, "latents")


def test_limits():
    data = save({"a": VALUES})
    with pytest.raises(RequestError, match="over the limit"):
        read_tensor(data, "latents", max_bytes=len(data) - 1)
    with Budget(max_bytes=20).applied(), pytest.raises(RequestError, match="over the limit"):
        read_tensor(data, "latents")


COMMAND = (*GENERATE, "--prompt", PROMPT)
CALL = QUICK | dict(num_inference_steps=2)
LATENT = ("--diffusers-kwargs", '{"output_type": "latent"}')


def test_one_command_s_latents_feed_the_next(cli, demo):
    expected = demo.generate(**CALL, output_type="latent").latents[0]
    assert cli(*COMMAND, *LATENT, "--seed", 1, "--output-file-path", "a").out.split() == ["a.safetensors"]
    assert cli("generate", "--config", "a.safetensors", "--output-file-path", "b.safetensors").status == 0
    assert all(torch.equal(load_file(f"{name}.safetensors")["latents"], expected) for name in "ab")
    assert cli(*COMMAND, "--media", "latents=a.safetensors", "--output-file-path", "c.png").status == 0
    assert same([Image.open("c.png")], arrays(demo.generate(**CALL, latents=expected)))


def test_a_name_that_does_not_suit_the_output_is_refused(cli):
    assert "end the name in .safetensors" in error_line(cli(*COMMAND, *LATENT, "--output-file-path", "a.png"))
    assert 'set output_type to "latent"' in error_line(cli(*COMMAND, "--output-file-path", "a.safetensors"))


def test_a_table_of_requests_saves_latents(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("seed\n1\n2\n")
    assert cli(*COMMAND, *LATENT, "--requests", "rows.csv", "--output-path", "out").status == 0
    first, second = (load_file(file)["latents"] for file in (tmp_path / "out").glob("*.safetensors"))
    assert not torch.equal(first, second)
