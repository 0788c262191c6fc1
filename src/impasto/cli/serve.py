"""`impasto serve`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from impasto.errors import RequestError
from impasto.options import ModelOptions
from impasto.request import Request, storable
from impasto.server.options import KEY_VARIABLE, ServeOptions


def serve_options(values: Mapping[str, Any]) -> ServeOptions:
    given = {name: value for name, value in ServeOptions.pick(values).items() if value is not None}
    return ServeOptions.parse({"api_key": os.environ.get(KEY_VARIABLE)} | given)


def run_serve(model: ModelOptions, defaults: Request, options: ServeOptions) -> None:
    from impasto.server.app import MEDIA_ROUTERS
    from impasto.server.serve import serve

    if defaults.lora_path and not defaults.lora_nickname:
        names = [Path(os.path.abspath(path)).name.removesuffix(".safetensors") for path in defaults.lora_path]
        if len(set(names)) < len(names):
            raise RequestError("is needed, as two LoRAs have the same file name; give each a name", "lora_nickname")
        defaults = defaults.but(lora_nickname=names)
    settings = {"options": {"warmup_request": {}} | storable(model) | storable(defaults), "plans": options.plans}
    serve(options, _public_name(model), "impasto.server.diffusion.load:load", settings, MEDIA_ROUTERS)


def _public_name(model: ModelOptions) -> str:
    """A folder goes by its last name, as clients are never shown a path."""
    folder = os.path.abspath(os.path.expanduser(model.model_path))
    return model.served_model_name or (os.path.basename(folder) if os.path.isdir(folder) else model.model_path)
