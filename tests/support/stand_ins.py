"""Tiny stand-ins for the published models and files that the recipes name, in the same families and formats."""

import shutil
from pathlib import Path

import torch

import original_names
from loading import own_pipeline
from lora_files import AI_TOOLKIT, Trainer
from weight_files import dequantized, read, retrained, write, write_quantized

_COMMIT = "a" * 40
_LIGHTX2V = Trainer("diffusion_model.", alpha=8.0)
_WEIGHT_ONLY = dict(full_precision_matrix_mult=True)  # so that the output can be compared with stock diffusers'


class OfflineHub:
    """A hub cache that holds only what a test puts there. Any other name fails, since the hub is offline."""

    def __init__(self, cache, monkeypatch):
        self._cache = cache
        for name, value in dict(HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=True).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
            monkeypatch.setenv(name, str(value))

    def repository(self, name):
        """Return the folder of a repository's files."""
        root = self._cache / f"models--{name.replace('/', '--')}"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs/main").write_text(_COMMIT)
        (snapshot := root / "snapshots" / _COMMIT).mkdir(parents=True, exist_ok=True)
        return snapshot

    def add(self, name, folder):
        return shutil.copytree(folder, self.repository(name), dirs_exist_ok=True)


def new_file(folder, name):
    (file := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
    return file


def z_image_files(base, models):
    """Write Z-Image's files into ComfyUI's `models` folder. Return a stock pipeline that has their weights."""
    pipe, naming, prefix = own_pipeline(base), original_names.Z_IMAGE, "model.diffusion_model."
    file = new_file(models, "diffusion_models/z_image_turbo_int8_convrot.safetensors")
    write_quantized(file, naming(retrained(pipe.transformer)), "rotated-int8", prefix)
    naming.restore(pipe.transformer, dequantized(read(file, prefix)))

    file = new_file(models, "text_encoders/qwen_3_4b_fp8_mixed.safetensors")
    write_quantized(file, retrained(pipe.text_encoder), "fp8", "model.", exclude_layers="embed", **_WEIGHT_ONLY)
    pipe.text_encoder.load_state_dict(dequantized(read(file, "model.")))

    write(new_file(models, "vae/ae.safetensors"), original_names.IMAGE_VAE(retrained(pipe.vae)))

    lora = AI_TOOLKIT.merge(pipe.transformer, ("to_q", "to_v", "w1", "w2"), factor=0.8)  # the recipe's scale
    write(new_file(models, "loras/pixel_art_style_z_image_turbo.safetensors"), lora)
    return pipe


def qwen_image_files(base, folder):
    """Write Qwen-Image's plain fp8 denoiser and its scaled fp8 text encoder."""
    pipe = own_pipeline(base)
    state = {key: weight.to(torch.float8_e4m3fn) for key, weight in pipe.transformer.state_dict().items()}
    write(new_file(folder, "diffusion_models/qwen_image_fp8_e4m3fn.safetensors"), state, "model.diffusion_model.")
    file = new_file(folder, "text_encoders/qwen_2.5_vl_7b_fp8_scaled.safetensors")
    write_quantized(file, read(base / "text_encoder/model.safetensors"), "fp8", exclude_layers="embed", **_WEIGHT_ONLY)


def wan22_files(base, folder):
    """Write Wan 2.2's two fp8 denoisers and their 4-step LoRAs. Return a stock pipeline with the LoRAs merged."""
    pipe, naming = own_pipeline(base), original_names.WAN
    for noise, denoiser in dict(high=pipe.transformer, low=pipe.transformer_2).items():
        file = new_file(folder, f"diffusion_models/wan2.2_t2v_{noise}_noise_14B_fp8_scaled.safetensors")
        state = dequantized(read(write_quantized(file, naming(retrained(denoiser)), "fp8", **_WEIGHT_ONLY)))
        torch.manual_seed(len(noise))  # a different LoRA for each
        lora = _LIGHTX2V.train({key: weight for key, weight in state.items() if key.startswith("blocks.")})
        write(new_file(folder, f"loras/wan2.2_t2v_lightx2v_4steps_lora_v1.1_{noise}_noise.safetensors"), lora)
        naming.restore(denoiser, state)
    return pipe
