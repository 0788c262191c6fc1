"""LoRAs on quantized weights, against stock diffusers with the same change merged into the dequantized weights."""

import dataclasses
import shutil

import diffusers
import pytest
import torch

from impasto import RequestError

import original_names
from helpers import PROMPT, STANDARD_CALL, arrays, same, stock
from loading import load
from lora_files import COMFYUI, KOHYA, Trainer, assert_as_merged, decibels, expected, fresh, generate, save
from weight_files import dequantized, read, write_gguf, write_quantized

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

DORA = dataclasses.replace(KOHYA, dora_axis=0)


def write_weights(tmp_path, state, layout):
    """Write a quantized file. Return it, and the dequantized values that it holds."""
    if layout == "gguf":
        return tmp_path / "weights.gguf", write_gguf(tmp_path / "weights.gguf", "flux", state)
    file = write_quantized(tmp_path / "weights.safetensors", state, layout, full_precision_matrix_mult=True)
    return file, dequantized(read(file))


@pytest.mark.parametrize("layout", ["rotated-int8", "fp8", "nvfp4", "gguf"])
def test_on_a_quantized_file_in_its_original_names(layout, folder, tmp_path):
    pipe = fresh(folder("flux"), "flux")
    weights, state = write_weights(tmp_path, original_names.FLUX(pipe.transformer.state_dict()), layout)
    files = [save(tmp_path / f"{n}.safetensors", each.train(state)) for n, each in enumerate((DORA, COMFYUI))]
    original_names.FLUX.restore(pipe.transformer, state)
    with load(folder("flux"), transformer_weights_path=weights) as engine:
        assert_as_merged(engine, "flux", pipe, lora_path=files)
        assert engine._model.denoisers[0].transformer_blocks[0].attn.to_q.codes.itemsize == 1


def test_on_a_quantized_text_encoder(folder, tmp_path):
    pipe = fresh(folder("flux2klein"), "flux2klein")
    weights, state = write_weights(tmp_path, pipe.text_encoder.state_dict(), "rotated-int8")
    pipe.text_encoder.load_state_dict(state)
    tensors = Trainer("text_encoders.qwen3_4b.transformer.", dora_axis=0).merge(pipe.text_encoder, "_proj")
    with load(folder("flux2klein"), text_encoder_path=weights) as engine:
        assert_as_merged(engine, "flux2klein", pipe, lora_path=save(tmp_path / "x.safetensors", tensors))


def test_a_quantized_embedding_table_is_refused(folder, tmp_path):
    encoder = fresh(folder("flux2klein"), "flux2klein").text_encoder
    write_gguf(weights := tmp_path / "x.gguf", "qwen3", original_names.LLAMA_CPP(encoder.state_dict()))
    file = save(tmp_path / "x.safetensors", Trainer("text_encoder.").merge(encoder, "embed_tokens"))
    with pytest.raises(RequestError, match="embed_tokens is quantized in the model, and is not a linear layer"):
        load(folder("flux2klein"), text_encoder_path=weights, lora_path=file)


@pytest.mark.parametrize("bits", [4, 8])
def test_on_a_folder_that_bitsandbytes_quantized(bits, folder, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    # Diffusers asks for a GPU, though bitsandbytes has CPU kernels.
    quantizer = getattr(diffusers.quantizers.bitsandbytes, f"BnB{bits}BitDiffusersQuantizer")
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(quantizer, "update_device_map", lambda *_: {"": "cpu"})
    # On some CPUs it repacks 4-bit weights, which it never does on a GPU, and fails on layers this narrow.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    model = shutil.copytree(folder("flux"), tmp_path / "model", ignore=shutil.ignore_patterns("transformer"))
    config = diffusers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    quantized = diffusers.FluxTransformer2DModel.from_pretrained(
        folder("flux") / "transformer", quantization_config=config, dtype=torch.float32, device_map="cpu"
    )
    quantized.save_pretrained(model / "transformer")
    pipe = fresh(folder("flux"), "flux")
    plain = diffusers.quantizers.bitsandbytes.dequantize_and_replace(quantized, [], config)
    pipe.transformer.load_state_dict(plain.state_dict())
    files = [
        save(tmp_path / f"{n}.safetensors", each.merge(pipe.transformer)) for n, each in enumerate((DORA, COMFYUI))
    ]
    with load(model) as engine:
        assert engine._model.denoisers[0].is_quantized
        base, ours = (arrays(generate(engine, "flux", lora_path=each)) for each in ([], files))
    right = expected(pipe, "flux")
    assert decibels(ours, right) > 45 and decibels(base, right) < 35


@pytest.mark.parametrize(
    ("options", "floor"),
    [
        (dict(quantization="int8"), 60),
        (dict(quantization="fp8"), 60),
        (dict(quantization="int8-matmul"), 40),  # which rounds each layer's input too
        (dict(quantization="int8-matmul", dit_layerwise_offload=True), 40),
    ],
    ids=["int8", "fp8", "int8-matmul", "offloaded"],
)
def test_on_weights_that_are_quantized_while_loading(options, floor, folder, tmp_path):
    """On the trained demo, against stock diffusers with the dequantized weights."""
    call = STANDARD_CALL | dict(prompt=PROMPT, num_inference_steps=3, true_cfg_scale=1.0, negative_prompt=None)
    pipe = fresh(folder("demo"), "demo")
    with load("demo", **options) as engine:
        for path, layer in engine._model.denoisers[0].named_modules():
            if isinstance(layer, torch.nn.Linear):
                pipe.transformer.get_submodule(path).weight.data = layer.weight.dequantize().clone()
        changes = [each.merge(pipe.transformer, ("to_v", "to_out.0", "norm_q", "net.2")) for each in (DORA, COMFYUI)]
        files = [save(tmp_path / f"{number}.safetensors", tensors) for number, tensors in enumerate(changes)]
        base, ours, again = (arrays(engine.generate(**call, seed=1, lora_path=each)) for each in ([], files, []))
    right = stock(pipe, 1, **call)
    assert decibels(ours, right) > floor and decibels(base, right) < 30
    assert same(base, again)
