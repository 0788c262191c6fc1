"""The hook through which one run replaces the VAE's `decode`, while other runs keep it."""

import contextvars
import functools
from collections.abc import Callable

from impasto.models.model import Model, ModelTransform

# A function that is given the VAE's own `decode`, and then its arguments. Each greenlet, and so each run, has its own.
decode_hook: contextvars.ContextVar[Callable[..., object] | None] = contextvars.ContextVar("decode", default=None)


class HookDecode(ModelTransform):
    """Sends the VAE's `decode` through `decode_hook`. It is the outermost wrapper, so a hook can bypass the others."""

    def apply(self, model: Model) -> None:
        for name in model.checkpoint.vae_names[:1]:
            if decode := getattr(model.modules[name], "decode", None):
                vars(model.modules[name])["decode"] = functools.wraps(decode)(functools.partial(_decode, decode))


def _decode(decode: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    hook = decode_hook.get()
    return hook(decode, *args, **kwargs) if hook else decode(*args, **kwargs)
