"""The VAE's load options, and the wrapper that casts and retries its `encode` and `decode`."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import diffusers
import torch
from torch.utils._pytree import tree_map

from impasto.errors import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import skeleton
from impasto.models.devices import DTYPES, out_of_memory, release_memory
from impasto.models.memory.tiling import tilings, use_tiling
from impasto.models.model import Model, ModelTransform
from impasto.options import ModelOptions
from impasto.utils.tensors import Args, Kwargs

_log = logging.getLogger(__name__)
_ENABLE_METHODS = {"vae_tiling": "enable_tiling", "vae_slicing": "enable_slicing"}


class VaeOptions(ModelTransform):
    """Applies `vae_tiling`, `vae_slicing` and `vae_precision`, and gives each VAE a `VaeWrapper`."""

    def check(self, checkpoint: Checkpoint) -> None:
        options, names = checkpoint.options, checkpoint.vae_names
        for field in ("vae_precision", *_ENABLE_METHODS):
            if getattr(options, field) and not names:
                raise RequestError(f"{checkpoint.name} has no VAE; drop it", field)
        for name in names if options.vae_tiling or options.vae_slicing else ():
            if (vae := skeleton(checkpoint, name)) is not None:
                _enable_tiling_and_slicing(vae, options)

    def apply(self, model: Model) -> None:
        dtype = DTYPES[model.vae_precision] if model.vae_precision != model.precision else None
        for name in model.checkpoint.vae_names:
            _enable_tiling_and_slicing(model.modules[name], model.options)
            VaeWrapper(name, model.modules[name], model.device, dtype)


class VaeWrapper:
    """Replaces a VAE's `encode` and `decode`. From the outside in, a call:

    1. is cast to the VAE's own `dtype`, if it has one, since most pipelines assume that it shares the denoiser's;
    2. is retried in ever smaller tiles after running out of memory;
    3. clears a causal VAE's frame cache after a failure, which the VAE itself does only when it finishes.
    """

    def __init__(self, name: str, vae: diffusers.ModelMixin, device: torch.device, dtype: torch.dtype | None) -> None:
        self._name, self._vae, self._device, self._dtype = name, vae, device, dtype
        for method in ("encode", "decode"):
            if stock := getattr(vae, method, None):
                setattr(vae, method, functools.wraps(stock)(functools.partial(self._call, method, stock)))
        if dtype:
            vae.to = functools.partial(self._move_without_casting, vae.to)

    def _call(self, method: str, stock: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if not (self._dtype and args and isinstance(tensor := args[0], torch.Tensor)):
            return self._call_with_retries(method, stock, args, kwargs)
        output = self._call_with_retries(method, stock, (tensor.to(self._dtype), *args[1:]), kwargs)
        return tree_map(lambda leaf: _cast_encoding(leaf, tensor.dtype), output) if method == "encode" else output

    def _call_with_retries(self, method: str, stock: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        attempts = [{}, *tilings(self._vae)]
        for tiling in attempts:
            try:
                with use_tiling(self._vae, tiling):
                    output = stock(*args, **kwargs)
                break
            except BaseException as error:
                if hasattr(self._vae, "clear_cache"):
                    self._vae.clear_cache()
                if not out_of_memory(error) or tiling is attempts[-1]:
                    raise
            release_memory(self._device)  # outside the handler, whose traceback holds the failed call's tensors
        if tiling:
            tiles = "smaller tiles" if self._vae.use_tiling else "tiles"
            effect = f"the {self._name} {method}d in {tiles}, which changes the output slightly"
            _log.warning(f"{self._device} ran out of memory, so {effect}")
        return output

    def _move_without_casting(self, to: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Some pipelines upcast the VAE and then cast it to the denoiser's dtype, which would round it permanently."""
        kwargs.pop("dtype", None)
        return to(*(self._dtype if isinstance(arg, torch.dtype) else arg for arg in args), **kwargs)


@contextmanager
def dtypes_restored_on_failure(vaes: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Some pipelines upcast their VAE for one call, and cast it back only if that call returns."""
    dtypes = {vae: _dtype_of(vae) for vae in vaes}
    try:
        yield
    except BaseException:
        for vae, dtype in dtypes.items():
            if _dtype_of(vae) != dtype:
                vae.to(dtype=dtype)
        raise


def _dtype_of(vae: torch.nn.Module) -> torch.dtype | None:
    return next((weight.dtype for weight in vae.parameters()), None)  # diffusers' `dtype` walks every layer


def _enable_tiling_and_slicing(vae: torch.nn.Module, options: ModelOptions) -> None:
    for field, method in _ENABLE_METHODS.items():
        try:
            if getattr(options, field):
                getattr(vae, method)()
        except (AttributeError, NotImplementedError):
            raise RequestError(f"{type(vae).__name__} has no {field.removeprefix('vae_')}; drop it", field) from None


def _cast_encoding(value: object, dtype: torch.dtype) -> object:
    """Cast a tensor, or in place the tensors of a latent distribution."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype)
    vars(value).update({key: item.to(dtype) for key, item in vars(value).items() if isinstance(item, torch.Tensor)})
    return value
