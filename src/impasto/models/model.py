"""A loaded pipeline on its device."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from impasto.errors import RequestError
from impasto.models import demo
from impasto.models.checkpoint import VAE_NAMES, Checkpoint
from impasto.models.devices import DTYPES, choose_device, default_precision
from impasto.models.two_stage import load_upsampler
from impasto.options import Precision


class Model:
    def __init__(self, checkpoint: Checkpoint) -> None:
        options = checkpoint.options
        self.checkpoint = checkpoint
        self.device = choose_device(options.device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        vaes = [name for name in checkpoint.components if name in VAE_NAMES]
        if options.vae_precision and not vaes:
            raise RequestError(f"{checkpoint.name} has no VAE; drop it", "vae_precision")
        with checkpoint.loading():
            self.precision = options.dit_precision or self._default_precision()
            self.vae_precision = options.vae_precision or checkpoint.family.vae_precision or self.precision
            self.pipeline = checkpoint.pipeline_class.from_pretrained(
                str(checkpoint.folder),
                dtype={"default": DTYPES[self.precision]} | dict.fromkeys(vaes, DTYPES[self.vae_precision]),
                variant=options.variant,
                trust_remote_code=options.trust_remote_code,
            ).to(self.device, silence_dtype_warnings=True)
        if self.vae_precision != self.precision:
            for name in vaes:
                _cast_at_boundary(getattr(self.pipeline, name), DTYPES[self.vae_precision])
        modules = {name: getattr(self.pipeline, name, None) for name in checkpoint.components}
        self.denoisers: list[Any] = [module for name, module in modules.items() if _is_denoiser(name, module)]
        self.attention_layers = [m for d in self.denoisers for m in d.modules() if "processor" in vars(m)]
        path = options.upsampler_path
        self.upsampler = load_upsampler(path, DTYPES[self.precision], self.device) if path else None
        self._siblings = {checkpoint.pipeline_class: self.pipeline}

        record = {"model_path": options.model_path, "revision": options.revision, "variant": options.variant}
        record |= {"dit_precision": self.precision, "vae_precision": self.vae_precision if vaes else None}
        record |= {"upsampler_path": path}
        self.record = {key: value for key, value in record.items() if value is not None}

    def pipeline_as(self, pipeline_class: Any) -> Any:
        """The same weights in the pipeline for another task."""
        if pipeline_class not in self._siblings:
            # from_pipe would cast the shared weights to one dtype.
            parts = dict(self.pipeline.config) | self.pipeline.components
            parameters = inspect.signature(pipeline_class).parameters.values()
            arguments = {p.name: parts.get(p.name) for p in parameters if p.name in parts or p.default is p.empty}
            self._siblings[pipeline_class] = pipeline_class(**arguments)
        return self._siblings[pipeline_class]

    def _default_precision(self) -> Precision:
        if self.checkpoint.is_demo:
            return demo.PRECISION
        return default_precision(self.device, sum(file.stat().st_size for file in self.checkpoint.denoiser_files))


def _is_denoiser(name: str, module: Any) -> bool:
    if not isinstance(module, torch.nn.Module) or re.search("vae|controlnet|encoder", name):
        return False
    takes_time = any(re.fullmatch("t|timestep.*", p) for p in inspect.signature(module.forward).parameters)
    return takes_time or bool(re.search("transformer|unet|denoiser", name))


def _cast_at_boundary(vae: Any, dtype: torch.dtype) -> None:
    """Let a VAE have its own precision: most pipelines assume that it shares the denoiser's."""

    def casting(method: Callable[..., Any], cast_back: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            output = method(tensor.to(dtype), *args, **kwargs)
            return _cast_encoding(output, tensor.dtype) if cast_back else output

        return wrapper

    vae.encode, vae.decode = casting(vae.encode, cast_back=True), casting(vae.decode, cast_back=False)


def _cast_encoding(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(dtype)
    if isinstance(value, tuple):
        return tuple(_cast_encoding(item, dtype) for item in value)
    if isinstance(value, dict):  # diffusers' output classes
        return type(value)(**{key: _cast_encoding(item, dtype) for key, item in value.items()})
    tensors = {key: item.to(dtype) for key, item in vars(value).items() if isinstance(item, torch.Tensor)}
    vars(value).update(tensors)  # a latent distribution
    return value
