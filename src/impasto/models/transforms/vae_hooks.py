"""The hooks through which one run replaces the VAE's `encode` or `decode`, while other runs keep them."""

import functools
from collections.abc import Callable
from contextvars import ContextVar

from impasto.models.model import Model, ModelTransform

_Hook = ContextVar[Callable[..., object] | None]

# Functions that are given the VAE's own method, and then its arguments. Each greenlet, and so each run, has its own.
encode_hook: _Hook = ContextVar("encode", default=None)
decode_hook: _Hook = ContextVar("decode", default=None)


class HookVae(ModelTransform):
    """Sends the VAE's calls through the hooks. It is the outermost wrapper, so a hook can bypass the others."""

    def apply(self, model: Model) -> None:
        for name in model.checkpoint.vae_names[:1]:
            for hook in (encode_hook, decode_hook):
                if method := getattr(model.modules[name], hook.name, None):
                    hooked = functools.partial(_call, hook, method)
                    vars(model.modules[name])[hook.name] = functools.wraps(method)(hooked)


def _call(hook: _Hook, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    replacement = hook.get()
    return replacement(method, *args, **kwargs) if replacement else method(*args, **kwargs)
