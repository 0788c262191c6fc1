"""MiniMax-H3 from the files that ComfyUI's users have: a pruned denoiser for one workflow, and the original VAEs."""

import shutil

import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ImageReference
from PIL import Image

from impasto import ModelError, RequestError
from impasto.engine.open_model import open_model
from impasto.models.memory.footprint import Footprint

import original_names
import tiny
from helpers import arrays, psnr
from loading import load, made
from lora_files import KOHYA, decibels, save
from weight_files import bytes_of, output_of, retrained, write, write_quantized

H3 = "minimax-h3"
CALL = tiny.MODULAR_CALLS[H3]


@pytest.fixture
def pipe(folder):
    return tiny.load_modular(folder(H3))


def pruned(dit, width=12):
    """Return a state dict with the principal components of the activated timestep embedding as its embedder."""
    with torch.no_grad():
        curve = torch.nn.functional.silu(dit.time_embedder(dit.time_proj(torch.linspace(0, 1, 1025))))
    mean = curve.mean(0)
    basis = torch.linalg.svd(curve - mean, full_matrices=False).Vh[:width].T
    state = {key: t for key, t in original_names.MINIMAX_H3(dit.state_dict()).items() if "time_embedder" not in key}
    for layer in [key.removesuffix("weight") for key in state if key.endswith("adaln_proj.linear.weight")]:
        weight = state[f"{layer}weight"]
        state |= {f"{layer}weight": weight @ basis, f"{layer}bias": state[f"{layer}bias"] + weight @ mean}
    return state | {"adaln_t_table": (curve - mean) @ basis}


def test_a_pruned_denoiser_gives_what_the_whole_one_does(pipe, folder, tmp_path):
    before = output_of(pipe, H3)
    retrained(pipe.transformer)
    file = write(tmp_path / "minimax_h3_fl2va_pruned.safetensors", pruned(pipe.transformer), "model.diffusion_model.")
    with load(folder(H3), transformer_weights_path=file) as engine:
        assert decibels(made(engine, H3), output_of(pipe, H3)) > 60 > 15 + decibels(made(engine, H3), before)
        checkpoint = engine.processor.checkpoint
        options = checkpoint.options.model_copy(update=dict(dit_precision="fp32"))
        sizes = {each.name: each.size for each in Footprint(checkpoint, None, {}).weights(options)}
        assert sizes["transformer"] == bytes_of(engine._model.pipeline.transformer)
        lora = save(tmp_path / "lora.safetensors", KOHYA.merge(pipe.transformer, ("to_q", "to_v")))
        changed = engine.generate(seed=1, lora_path=lora, diffusers_kwargs=CALL)
        assert decibels(arrays(changed), output_of(pipe, H3)) > 60


def test_a_pruned_int8_denoiser_runs_in_bfloat16_with_its_adaln_in_float32(pipe, folder, tmp_path):
    file = tmp_path / "minimax_h3_fl2va_pruned_int8_convrot.safetensors"
    write_quantized(file, pruned(pipe.transformer), "rotated-int8", exclude_layers="adaln|patch_proj|final_layer")
    with load(folder(H3), transformer_weights_path=file, dit_precision="bf16", vae_precision="fp32") as engine:
        block = engine._model.pipeline.transformer.transformer_blocks[0]
        assert (block.adaln_proj.linear.weight.dtype, block.attn.to_q.weight.dtype) == (torch.float32, torch.bfloat16)
        assert psnr(made(engine, H3)[0], output_of(pipe, H3)[0]) > 30


@pytest.mark.parametrize("as_model", [False, True])
def test_a_file_for_one_workflow_needs_no_weights_of_the_other(as_model, pipe, folder, tmp_path):
    base = shutil.copytree(folder(H3), tmp_path / "base", ignore=shutil.ignore_patterns("transformer"))
    index = base / "modular_model_index.json"
    index.write_text(index.read_text().replace(str(folder(H3)), str(base)))
    file = write(tmp_path / "minimax_h3_ref2va.safetensors", original_names.MINIMAX_H3(retrained(pipe.transformer_ref)))
    image = Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 20).convert("RGB")
    references = [MiniMaxH3ImageReference(image=image)]
    with load(file, base_model=base) if as_model else load(base, transformer_weights_path=file) as engine:
        ours = engine.generate(seed=1, diffusers_kwargs=dict(CALL, references=[image]))
        with pytest.raises(RequestError, match="without references needs the transformer, which is not loaded"):
            made(engine, H3)
    assert decibels(arrays(ours), output_of(pipe, H3, references=references)) > 60


def test_references_are_refused_without_their_denoiser(pipe, folder, tmp_path):
    file = write(tmp_path / "x.safetensors", pipe.transformer.state_dict())
    processor = open_model(dict(model_path=folder(H3), transformer_weights_path=f"transformer={file}"))
    with pytest.raises(RequestError, match="with references needs the transformer_ref"):
        processor.admit(dict(prompt="a", diffusers_kwargs=dict(references=[Image.new("RGB", (32, 32))])))
    with pytest.raises(RequestError, match="give a file for each of transformer, transformer_ref"):
        open_model(dict(model_path=folder(H3), transformer_weights_path=file))


def statistics(vae):
    return {key: torch.tensor(vae.config[key]).half() for key in ("latents_mean", "latents_std")}


def test_both_vaes_in_their_original_names(pipe, folder, tmp_path):
    video = original_names.MINIMAX_H3_VAE(retrained(pipe.vae)) | {"decoder.mask_token": torch.ones(1, 1, 32)}
    for key in [key for key in video if "to_qkv" in key]:
        video[key] = video[key].unflatten(0, (3, 2, -1)).transpose(0, 1).flatten(0, 2)
    audio = dict(retrained(pipe.audio_vae))
    for key in [key.removesuffix("_g") for key in audio if key.endswith("weight_g")]:
        audio[key] = torch._weight_norm(audio.pop(f"{key}_v"), audio.pop(f"{key}_g"))
    files = [tmp_path / "audio.safetensors", write(tmp_path / "video.safetensors", video | statistics(pipe.vae))]
    write(files[0], audio | statistics(pipe.audio_vae))
    with load(folder(H3), vae_path=files) as engine:
        torch.testing.assert_close(engine._model.pipeline.vae.state_dict(), pipe.vae.state_dict())
        assert decibels(made(engine, H3), output_of(pipe, H3)) > 60
    write(files[0], audio | {"latents_std": torch.full((4,), 2.0)})
    with pytest.raises(ModelError, match="latents_std is not the config's"):
        load(folder(H3), vae_path=files)
