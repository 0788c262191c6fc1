"""A VAE's own options: tiling, slicing and precision; and what it does after a failure."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from impasto.errors import RequestError
from impasto.models.checkpoint import VAE_NAMES, Checkpoint
from impasto.models.components import skeleton
from impasto.models.devices import DTYPES
from impasto.models.memory.tiling import retry_in_tiles
from impasto.models.transforms.base import ModelTransform
from impasto.options import ModelOptions

if TYPE_CHECKING:
    from impasto.models.model import Model

_SWITCHES = {"vae_tiling": "enable_tiling", "vae_slicing": "enable_slicing"}


class VaeOptions(ModelTransform):
    """Applies tiling, slicing and a precision of its own to each VAE, and its retry in tiles."""

    def check(self, checkpoint: Checkpoint) -> None:
        options, names = checkpoint.options, vae_names(checkpoint)
        for field in ("vae_precision", *_SWITCHES):
            if getattr(options, field) and not names:
                raise RequestError(f"{checkpoint.name} has no VAE; drop it", field)
        for name in names if options.vae_tiling or options.vae_slicing else ():
            if (shape := skeleton(checkpoint, name)) is not None:
                split_work(shape, options)

    def apply(self, model: "Model") -> None:
        for name in vae_names(model.checkpoint):
            vae = model.modules[name]
            split_work(vae, model.options)
            clear_after_failure(vae)
            retry_in_tiles(name, vae, model.device)
            if model.vae_precision != model.precision:
                cast_at_boundary(vae, DTYPES[model.vae_precision])


def vae_names(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint.components if name in VAE_NAMES]


def split_work(vae: Any, options: ModelOptions) -> None:
    for field, method in _SWITCHES.items():
        if getattr(options, field):
            try:
                getattr(vae, method)()
            except (AttributeError, NotImplementedError):
                raise RequestError(
                    f"{type(vae).__name__} has no {field.removeprefix('vae_')}; drop it", field
                ) from None


def clear_after_failure(vae: Any) -> None:
    """Causal VAEs carry activations from frame to frame, and drop them only when they finish."""

    def clearing(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except BaseException:
                vae.clear_cache()
                raise

        return wrapper

    if hasattr(vae, "clear_cache"):
        vae.encode, vae.decode = clearing(vae.encode), clearing(vae.decode)


def cast_at_boundary(vae: Any, dtype: torch.dtype) -> None:
    """Let a VAE have its own precision: most pipelines assume that it shares the denoiser's."""

    def casting(method: Callable[..., Any], cast_back: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            output = method(tensor.to(dtype), *args, **kwargs)
            return _cast_encoding(output, tensor.dtype) if cast_back else output

        return wrapper

    def keeping_precision(*args: Any, **kwargs: Any) -> Any:
        # Some pipelines widen the VAE and then cast it to the denoiser's precision, which would round it for good.
        kwargs.pop("dtype", None)
        return move(*(dtype if isinstance(arg, torch.dtype) else arg for arg in args), **kwargs)

    move, vae.to = vae.to, keeping_precision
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
