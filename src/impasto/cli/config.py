"""`--config`: a flat map of flag names, from JSON, from YAML, or from a PNG or MP4 that Impasto wrote."""

import functools
import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from impasto.accelerators.forecast.plan import PlanSet, load_plans
from impasto.errors import RequestError, suggestion
from impasto.media.record import CARRIERS, read_record
from impasto.options import RECORDED
from impasto.request import CACHE_FIELDS, NOT_STORED, Request
from impasto.utils.files import read_data

# Images get passed around, so one may say what to make, but never to trust code or where to write.
_RECORDED = {*Request.model_fields, *RECORDED} - {"prompt_path"}

# Typing a flag also overrides the file's other ways of saying the same thing.
_RIVALS = {
    "prompt": ("prompt_path",),
    "prompt_path": ("prompt",),
    **dict.fromkeys(CACHE_FIELDS, (*CACHE_FIELDS, "min_psnr")),
    "lora_path": ("lora_scale", "lora_weight_name", "lora_nickname", "lora_target"),
    "min_psnr": ("speedup",),
    "scheduler": ("scheduler_config",),
    "output_file_path": ("output_path", "output_file_name"),
}


class ConfigFile:
    """It is read once, since a pipe would be empty the second time."""

    def __init__(self, name: str) -> None:
        self.path = Path(os.path.expanduser(name))
        self.is_media = self.path.suffix.lower() in CARRIERS

    @functools.cached_property
    def data(self) -> Any:
        return read_record(self.path) if self.is_media else read_data(self.path, "config")


def with_config(typed: dict[str, Any], config: ConfigFile | None, fields: Collection[str]) -> dict[str, Any]:
    """The typed flags, laid over the file's."""
    if config is None:
        return typed
    typed = {name: value for name, value in typed.items() if name != "config"}
    path, is_media = config.path, config.is_media
    stored = _options(config.data, path, _RECORDED & {*fields} if is_media else fields)
    if {"output_path", "output_file_name"} & typed.keys() and isinstance(stored.get("output_file_path"), str):
        whole = Path(stored.pop("output_file_path"))
        stored |= {"output_path": whole.parent, "output_file_name": whole.name}
    overridden = {*typed, *(rival for name in typed for rival in _RIVALS.get(name, ()))}
    if [typed.get(name) for name in CACHE_FIELDS if name in typed] in (["cache_dit"], ["cache-dit"]):
        overridden -= {"cache_config", "cache_dit_config"}  # the back end alone leaves the file's settings for it
    if not is_media and _picks_a_plan(typed, stored.get("cache_plan")):
        overridden.remove("cache_plan")
    kept = {name: value for name, value in stored.items() if name not in overridden}
    for name, value in kept.items():
        if is_media and NOT_STORED in json.dumps(value) and name not in ("prompt", "negative_prompt"):
            raise RequestError(f"came from memory, so {path} does not hold it; give it again", name)
    return (_unguided(kept, typed) if is_media else kept) | typed


def stored_flags(config: ConfigFile | None) -> dict[str, Any]:
    """What a JSON or YAML config file sets, under any names."""
    if config is None or config.is_media or not isinstance(config.data, dict):
        return {}
    return {_name(key): value for key, value in config.data.items()}


def _unguided(record: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
    """A record with no negative prompt ran without true CFG, which the checkpoint's default one would turn on."""
    extras = record.get("diffusers_kwargs")
    names = [*record, *typed, *(extras if isinstance(extras, dict) else ())]
    is_off = "true_cfg_scale" in record and not any(name.startswith("negative_prompt") for name in names)
    return record | {"true_cfg_scale": 1.0} if is_off else record


def _picks_a_plan(typed: dict[str, Any], plans: Any) -> bool:
    """Whether a typed speedup chooses among the file's several plans, and so does not replace them."""
    if plans is None or typed.keys() & CACHE_FIELDS != {"speedup"}:
        return False
    with suppress(RequestError):  # a bad speedup is refused later, and a replaced plan need not open
        return Request.parse({"speedup": typed["speedup"]}).speedup != 1 and isinstance(load_plans(plans), PlanSet)
    return False


def _name(key: Any) -> str:
    return str(key).strip().lstrip("-").replace("-", "_")


def _options(data: Any, path: Path, fields: Collection[str]) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise RequestError(f"{path} is not a map of flag names to values; write it as one", "config")
    options: dict[str, Any] = {}
    for key, value in data.items():
        name = _name(key)
        if name == "no_save_output" and isinstance(value, bool):
            name, value = "save_output", not value
        if name not in fields:
            raise RequestError(
                f"{path} sets {key}, which is no option here; {suggestion(name, fields, 'drop it')}", "config"
            )
        if name in options:
            raise RequestError(f"{path} sets {name} twice; keep one", "config")
        options[name] = value
    return options
