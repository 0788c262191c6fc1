"""The trials of `impasto check`, which compare an engine with stock diffusers."""

import gc
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import diffusers
import numpy as np
import safetensors.torch
import torch
from PIL.Image import Image

from impasto.check.features import Feature, TrialResult
from impasto.engine.engine import Engine
from impasto.engine.open_model import open_model
from impasto.errors import GenerationError, ImpastoError, RequestError, one_line
from impasto.models import demo
from impasto.models.attention.settings import SPARSE, SparseSettings
from impasto.models.devices import DTYPES, default_precision, release_memory
from impasto.options import Precision
from impasto.utils.psnr import psnr

_CALL = demo.DEFAULTS | {"prompt": demo.PROMPT, "num_inference_steps": 6}
_SEED = 1
_CACHED_RUN_STEPS = 20
_BATCH = 4
_WIDE = 1024
_SPARE_BYTES = 2**27  # enough for the demo at its own size
_TOO_LARGE = {"height": 4096, "width": 4096, "num_inference_steps": 1}
_LORA_RANK, _LORA_SIZE = 4, 0.12
_LARGEST_FP8, _LARGEST_FP4 = 448.0, 6.0
# For each file format: its name in ComfyUI, comfy-kitchen's layout, and the value to which a static input scale maps
# the peak of a layer's input.
_FILE_FORMATS = {
    "int8": ("int8_tensorwise", "TensorWiseINT8Layout", None),
    "fp8": ("float8_e4m3fn", "TensorCoreFP8Layout", _LARGEST_FP8),
    "nvfp4": ("nvfp4", "TensorCoreNVFP4Layout", _LARGEST_FP8 * _LARGEST_FP4),
}


class _UnavailableError(Exception):
    """The device or the installed libraries rule a feature out."""


class _IneffectiveError(Exception):
    """A feature had no effect, even if its output was right."""


class Trials:
    """Runs the trials on a device. A trial is a method that takes a `Feature` and returns the PSNR against stock."""

    def __init__(self, device: torch.device, folder: Path) -> None:
        """`folder` is for the weight files that trials write."""
        self._device, self._folder = device, folder
        self.precision = default_precision(device, weight_bytes=0)
        self._stock_images: dict[str, Image] = {}

    def run(self, feature: Feature) -> TrialResult:
        try:
            decibels = getattr(self, feature.trial)(feature)
        except _UnavailableError as error:
            return TrialResult("skipped", note=str(error))
        except Exception as error:
            kind = "" if isinstance(error, ImpastoError | _IneffectiveError) else f"{type(error).__name__}: "
            return TrialResult("FAILED", note=kind + one_line(error))
        if decibels >= feature.floor:
            return TrialResult("ok", decibels)
        return TrialResult("FAILED", decibels, "the output is too far from that of stock diffusers")

    def stock_against_cpu(self, feature: Feature) -> float:
        """Compare stock diffusers on the device and on the CPU. A failure is in torch, diffusers or the driver."""
        exact = _pipeline(torch.device("cpu"), "fp32")
        # Both get one noise, as in torch 2.11 a seed gives other noise in 16 bits than in 32.
        shape = 1, exact.transformer.config.in_channels // 4, _CALL["height"], _CALL["width"]
        noise, _ = exact.prepare_latents(*shape, exact.dtype, exact.device, torch.Generator().manual_seed(_SEED))
        call = _CALL | {"latents": noise}
        return _psnr([_image(self._pipeline(), call)], [_image(exact, call)])

    def generate(self, feature: Feature) -> float:
        with self._engine(feature) as engine:
            for entry in engine.stats()["speed"]:
                for name, fault in entry["failed"].items():
                    raise _IneffectiveError(f"no {name} for the {entry['what']}: {fault}")
            return self._compare(engine, feature)

    def device_noise(self, feature: Feature) -> float:
        with self._engine(feature) as engine:
            ours = engine.generate(seed=_SEED, generator_device=self._device.type, **_CALL).images
        return _psnr(ours, [_image(self._pipeline(), _CALL, generator_device=self._device.type)])

    def batch(self, feature: Feature) -> float:
        with self._engine(feature) as engine:
            result, stats = engine.generate(seed=_SEED, num_outputs_per_prompt=_BATCH, **_CALL), engine.stats()
        if max(stats["batch_sizes"]) < 2:
            raise _IneffectiveError("; ".join(["no calls shared a batch", *stats["batch_obstacles"]]))
        pipeline = self._pipeline()
        return _psnr(result.images, [_image(pipeline, _CALL, _SEED + index) for index in range(_BATCH)])

    def skip_work(self, feature: Feature) -> float:
        call = _CALL | {"num_inference_steps": _CACHED_RUN_STEPS}
        with self._engine(feature) as engine:
            result = engine.generate(seed=_SEED, **call, **feature.request)
        if result.metrics["blocks_computed"] == result.metrics["blocks_total"]:
            raise _IneffectiveError("no work was skipped")
        return _psnr(result.images, [self._stock(feature, call)])

    def approximate_attention(self, feature: Feature) -> float:
        with self._engine(feature) as engine:
            result = engine.generate(seed=_SEED, **_CALL)
        if unused := [warning for warning in result.warnings if warning.startswith("attention_backend")]:
            raise _IneffectiveError(unused[0])
        return _psnr(result.images, [self._stock(feature)])

    def sparse_kernel(self, feature: Feature) -> float:
        """Compare sol_attn's kernel with its eager form. The bundled model is too short for any block to be pooled."""
        from impasto.models.attention.kernels import is_available, sparse_attention

        if self._device.type != "cuda" or not is_available(SPARSE, self._device):
            raise _UnavailableError(f"{SPARSE} has no kernel for {self._device}")
        generator, settings = torch.Generator().manual_seed(_SEED), SparseSettings.parse({})
        qkv = torch.randn(3, 1, 4, _WIDE, 128, generator=generator).to(DTYPES[self.precision])
        ours, exact = (
            sparse_attention(q, k, v, None, settings, 8).float().cpu() for q, k, v in (qkv.to(self._device), qkv)
        )
        return float(20 * torch.log10(exact.norm() / (ours - exact).norm()))  # with the RMS as the peak

    def lora(self, feature: Feature) -> float:
        file, pipeline = self._folder / "lora.safetensors", self._pipeline()
        _write_and_merge_lora(file, pipeline.transformer)
        with self._engine(feature) as engine:
            adapted = engine.generate(seed=_SEED, lora_path=file, **_CALL).images
            if self._compare(engine, feature) < feature.floor:
                raise _IneffectiveError("the LoRA changed the next request, which had none")
        return _psnr(adapted, [_image(pipeline, _CALL)])

    def offload(self, feature: Feature) -> float:
        before = self._allocated()
        with self._engine(feature) as engine:
            self._require_freed(self._allocated() - before, "offload")
            return self._compare(engine, feature)

    def sleep(self, feature: Feature) -> float:
        before = self._allocated()
        with self._engine(feature) as engine:
            engine.sleep()
            self._require_freed(self._allocated() - before, "sleep")
            engine.wake_up()
            return self._compare(engine, feature)

    def out_of_memory(self, feature: Feature) -> float:
        """Check that a request which runs out of VRAM fails, and that the next one still works."""
        if self._device.type != "cuda":
            raise _UnavailableError("only a CUDA GPU's memory can be capped")
        with self._engine(feature) as engine:
            self._compare(engine, feature)  # so that the libraries' workspaces exist
            with _vram_capped(self._device):
                try:
                    engine.generate(seed=_SEED, **_CALL | _TOO_LARGE)
                except GenerationError as error:
                    if "ran out of memory" not in str(error):
                        raise
                    return self._compare(engine, feature)
        raise _IneffectiveError("a request that should not fit under the cap did fit")

    def vae_tiling(self, feature: Feature) -> float:
        call, pipeline = _CALL | dict(feature.request), self._pipeline()
        pipeline.vae.enable_tiling()
        with self._engine(feature) as engine:
            return _psnr(engine.generate(seed=_SEED, **call).images, [_image(pipeline, call)])

    def wide_int8_layer(self, feature: Feature) -> float:
        """Test the int8 kernels for the rotation size of large models, for which the bundled model is too narrow."""
        from impasto.models.formats.quantized import Quantized, set_quantized

        if self._device.type == "mps":
            raise _UnavailableError("int8-matmul runs on a CPU or on CUDA")
        weight, inputs = torch.randn(2, _WIDE, _WIDE, generator=torch.Generator().manual_seed(_SEED)) / _WIDE**0.25
        layer, dtype = torch.nn.Linear(_WIDE, _WIDE, bias=False), DTYPES[self.precision]
        set_quantized([layer], Quantized.of(weight.to(self._device), "int8-matmul"), dtype)
        ours, exact = layer.to(self._device)(inputs.to(self._device, dtype)).float().cpu(), inputs @ weight.T
        return _psnr([ours], [exact])

    def quantized_file(self, feature: Feature) -> float:
        if self._device.type == "mps" and feature.file_format != "int8":
            raise _UnavailableError("MPS cannot read this format")
        file, pipeline, peaks = self._folder / "denoiser.safetensors", _pipeline(torch.device("cpu"), "fp32"), {}
        for path, layer in _block_layers(pipeline.transformer).items():
            peaks[path] = 0.0
            layer.register_forward_pre_hook(
                lambda _, args, path=path: peaks.update({path: max(peaks[path], float(args[0].abs().max()))})
            )
        _image(pipeline, _CALL)
        _write_quantized(file, pipeline.transformer, feature.file_format, peaks)
        with self._engine(feature, transformer_weights_path=file) as engine:
            return self._compare(engine, feature)

    def _engine(self, feature: Feature, **more: object) -> Engine:
        options = {"device": str(self._device), "dit_precision": self.precision, **feature.load, **more}
        try:
            return Engine(open_model({"model_path": demo.NAME, **options}))
        except RequestError as error:
            if error.field in feature.load:
                raise _UnavailableError(error.reason) from error
            raise

    def _compare(self, engine: Engine, feature: Feature) -> float:
        return _psnr(engine.generate(seed=_SEED, **_CALL).images, [self._stock(feature)])

    def _stock(self, feature: Feature, call: Mapping[str, object] = _CALL) -> Image:
        precision = feature.load.get("dit_precision", self.precision)
        if (key := repr((precision, call))) not in self._stock_images:
            self._stock_images[key] = _image(_pipeline(self._device, precision), call)
        return self._stock_images[key]

    def _pipeline(self) -> diffusers.DiffusionPipeline:
        return _pipeline(self._device, self.precision)

    def _allocated(self) -> int:
        gc.collect()
        return torch.cuda.memory_allocated(self._device) if self._device.type == "cuda" else 0

    def _require_freed(self, held: int, feature: str) -> None:
        # The files are in 16 bits. The VAE and the layers outside the blocks may stay, and are far smaller.
        if held > sum(file.stat().st_size for file in demo.FOLDER.glob("transformer/*.safetensors")) / 4:
            raise _IneffectiveError(f"{feature} left {held:,} bytes on the device")


def _pipeline(device: torch.device, precision: Precision) -> diffusers.DiffusionPipeline:
    pipeline = diffusers.DiffusionPipeline.from_pretrained(demo.FOLDER, dtype=DTYPES[precision]).to(device)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _image(
    pipeline: diffusers.DiffusionPipeline, call: Mapping[str, object], seed: int = _SEED, generator_device: str = "cpu"
) -> Image:
    image: Image = pipeline(generator=torch.Generator(generator_device).manual_seed(seed), **call).images[0]
    return image


def _psnr(ours: Sequence[object], theirs: Sequence[object]) -> float:
    """Return the PSNR in dB of the worst pair."""
    return float(np.min([psnr(np.asarray(a), np.asarray(b)) for a, b in zip(ours, theirs, strict=True)]))


@contextmanager
def _vram_capped(device: torch.device) -> Iterator[None]:
    release_memory(device)
    cap = torch.cuda.memory_reserved(device) + _SPARE_BYTES
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info(device)[1], device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def _block_layers(denoiser: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    """Return the attention and feed-forward linear layers by path. Published files quantize only these."""
    return {
        path: layer
        for path, layer in denoiser.named_modules()
        if isinstance(layer, torch.nn.Linear) and "blocks." in path and "norm" not in path
    }


def _write_quantized(file: Path, denoiser: torch.nn.Module, file_format: str, input_peaks: dict[str, float]) -> None:
    """Write a denoiser in ComfyUI's format. `input_peaks` has the layers to quantize, with their largest inputs."""
    from comfy_kitchen.tensor import QuantizedTensor

    name, layout, input_range = _FILE_FORMATS[file_format]
    rotation = {"convrot": True, "convrot_groupsize": 16} if file_format == "int8" else {}
    description, settings = {"format": name} | rotation, rotation | ({"per_channel": True} if rotation else {})
    state = {key: tensor.float().cpu() for key, tensor in denoiser.state_dict().items()}
    for path, peak in input_peaks.items():
        tensors = dict(QuantizedTensor.from_float(state[f"{path}.weight"], layout, **settings).state_dict("weight"))
        if input_range:
            tensors["input_scale"] = torch.tensor(peak / input_range)
        tensors["comfy_quant"] = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
        state |= {f"{path}.{suffix}": tensor.contiguous() for suffix, tensor in tensors.items()}
    safetensors.torch.save_file(state, file)


def _write_and_merge_lora(file: Path, denoiser: torch.nn.Module) -> None:
    """Write a random LoRA, and add its product to the denoiser's weights."""
    generator = torch.Generator().manual_seed(0)
    state: dict[str, torch.Tensor] = {}
    for path, layer in _block_layers(denoiser).items():
        if path.endswith(("to_q", "to_v")):
            down = _LORA_SIZE * torch.randn(_LORA_RANK, layer.in_features, generator=generator)
            up = _LORA_SIZE * torch.randn(layer.out_features, _LORA_RANK, generator=generator)
            state |= {f"transformer.{path}.lora_A.weight": down, f"transformer.{path}.lora_B.weight": up}
            layer.weight.data = (layer.weight.data.float().cpu() + up @ down).to(layer.weight)
    safetensors.torch.save_file(state, file)
