"""`textual_inversion_path`, against stock diffusers and its own loader."""

import argparse
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from impasto import ModelError, RequestError

import tiny
from helpers import arrays, same, stock
from loading import load, own_pipeline
from tiny.controls import EDGES, TOKEN, save_controlnet, save_inversion

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")


def ours(engine, family, prompt, **request):
    return arrays(engine.generate(seed=1, **tiny.CALLS[family] | dict(prompt=prompt) | request))


def theirs(pipe, family, prompt):
    return stock(pipe, 1, **tiny.CALLS[family] | dict(prompt=prompt))


def test_each_form_of_file_tells_its_token(caplog, folder, tmp_path):
    files = [
        save_inversion(tmp_path / "learned_embeds.safetensors"),
        save_inversion(tmp_path / "renamed.pt", "a1111", "inner", vectors=3, seed=2),
        save_inversion(tmp_path / "easynegative.safetensors", "a1111", seed=3),
        save_inversion(tmp_path / "one.bin", token="<one>", vectors=1, seed=4),
    ]
    pipe, prompt = own_pipeline(folder("sd")), f"a {TOKEN} inner easynegative <one>"
    without = theirs(pipe, "sd", prompt)
    for file, token in zip(files, (None, None, "easynegative", None), strict=True):
        pipe.load_textual_inversion(str(file), token=token)
    with load(folder("sd"), textual_inversion_path=files) as engine:
        made = ours(engine, "sd", prompt)
        assert same(ours(engine, "sd", prompt), made)  # from the embedding cache
    assert same(made, theirs(pipe, "sd", prompt))
    assert not same(made, without)
    tokens = re.findall(r"write (\S+) in a prompt", caplog.text)
    assert tokens == [TOKEN, "inner", "easynegative", "<one>"]


def test_sdxl_files_reach_both_encoders_under_a_given_token(folder, tmp_path):
    file, pipe = save_inversion(tmp_path / "style.safetensors", "sdxl"), own_pipeline(folder("sdxl"))
    tensors = load_file(file)
    pipe.load_textual_inversion(tensors["clip_l"], token="<s>")
    pipe.load_textual_inversion(tensors["clip_g"], "<s>", pipe.tokenizer_2, pipe.text_encoder_2)
    with load(folder("sdxl"), textual_inversion_path=file, textual_inversion_token="<s>") as engine:
        assert same(ours(engine, "sdxl", "a <s>"), theirs(pipe, "sdxl", "a <s>"))
        assert engine.generate(**tiny.CALLS["sdxl"]).model["textual_inversion_token"] == ["<s>"]


def test_a_quantized_encoder_gets_the_exact_vectors(folder, tmp_path):
    file = save_inversion(tmp_path / "toy.safetensors")
    with load(folder("flux"), textual_inversion_path=file, text_encoder_quantization="int8") as engine:
        table = engine._model.modules["text_encoder"].get_input_embeddings().weight
        assert torch.equal(table[-2:], load_file(file)[TOKEN])
        assert not same(ours(engine, "flux", f"a {TOKEN}"), ours(engine, "flux", "a "))


def test_a_pipeline_that_reads_one_vector_is_reported(folder, tmp_path):
    options = dict(controlnet_path=save_controlnet("flux", tmp_path / "net"))
    with load(folder("flux"), textual_inversion_path=save_inversion(tmp_path / "toy.bin"), **options) as engine:
        result = engine.generate(**tiny.CALLS["flux"] | dict(prompt=TOKEN, control_image_path=EDGES))
    assert any("reads only the first of the 2 vectors" in warning for warning in result.warnings)


def test_files_that_do_not_fit_are_refused_before_weights_load(folder, no_weights, tmp_path):
    toy, file = save_inversion(tmp_path / "toy.safetensors"), tmp_path / "bad.safetensors"
    for tensors, message in [
        ({"<a>": torch.ones(2, 768)}, "its vectors have 768 values, and the text_encoder's have 32"),
        ({"clip_l": torch.ones(2, 32), "clip_g": torch.ones(2, 32)}, "for a text_encoder_2, which the model lacks"),
        ({"clip_l": torch.ones(2, 32), "t5": torch.ones(2, 32)}, "unknown tensor t5"),
        ({"<a>": torch.ones(2, 2, 32)}, "is no embedding"),
        ({"<a>": torch.full((32,), torch.nan)}, "not finite"),
        ({TOKEN: torch.ones(32)}, f"two files use the token {TOKEN}"),
    ]:
        save_file(tensors, file)
        with pytest.raises(RequestError, match=message):
            load(folder("sd"), textual_inversion_path=[toy, file])
    torch.save({"<a>": argparse.Namespace()}, tmp_path / "object.pt")
    with pytest.raises(ModelError, match="holds only tensors"):
        load(folder("sd"), textual_inversion_path=tmp_path / "object.pt")
    with pytest.raises(RequestError, match="textual_inversion_token: has 2 tokens"):
        load(folder("sd"), textual_inversion_path=toy, textual_inversion_token=["a", "b"])


def test_a_token_that_is_a_word_already_is_refused(folder, tmp_path):
    with pytest.raises(RequestError, match="textual_inversion_token: is needed, as a is a word of the model"):
        load(folder("sd"), textual_inversion_path=save_inversion(tmp_path / "a.safetensors", "a1111"))
