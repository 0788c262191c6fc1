"""The `--config` file: a flat map of flag names, from JSON, from YAML, or from an output that Impasto wrote."""

import functools
import json
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from impasto.accelerators.forecast.plan import PlanSet, load_plans
from impasto.cli.flags import hint_for_key
from impasto.errors import RequestError
from impasto.media.record import RECORD_SUFFIXES, read_record
from impasto.options import RECORDED
from impasto.request import ACCELERATOR_FIELDS, LORA_FIELDS, NOT_STORED, Request
from impasto.utils.files import read_data
from impasto.utils.problems import Problems

# An output file may come from anyone, so it may say what to generate, but never run code or choose where to write.
_ALLOWED_IN_MEDIA = {*Request.model_fields, *RECORDED} - {"prompt_path"}

# A typed flag also overrides these related options in the file.
_OVERRIDES = {
    "prompt": ("prompt_path",),
    "prompt_path": ("prompt",),
    **dict.fromkeys(ACCELERATOR_FIELDS, (*ACCELERATOR_FIELDS, "min_psnr")),
    "lora_path": LORA_FIELDS,
    "min_psnr": ("speedup",),
    "scheduler": ("scheduler_config",),
    "output_file_path": ("output_path", "output_file_name"),
}


class ConfigFile:
    """A config file or a generated file with a record. It is read once, as a pipe would be empty the second time."""

    def __init__(self, name: str) -> None:
        self.path = Path(os.path.expanduser(name))
        self.is_media = self.path.suffix.lower() in RECORD_SUFFIXES

    @functools.cached_property
    def data(self) -> object:
        return read_record(self.path) if self.is_media else read_data(self.path, "config")


def with_config(typed: dict[str, object], config: ConfigFile | None, fields: Collection[str]) -> dict[str, object]:
    """Merge the typed flags over the config file's. `fields` are the options that the command takes."""
    return merge_config(typed, config, {} if config is None else stored_options(config, fields))


def merge_config(typed: dict[str, object], config: ConfigFile | None, stored: dict[str, object]) -> dict[str, object]:
    """Merge the typed flags over `stored`, the options that were read from the config file."""
    files: Any = typed.get("media", ())
    typed = {name: value for name, value in typed.items() if name != "media" and not (config and name == "config")}
    if files and (config is None or "diffusers_kwargs" in typed):
        typed = _with_files(typed, files, replaces=False)
    if config is None:
        return typed
    path, is_media = config.path, config.is_media
    if {"output_path", "output_file_name"} & typed.keys() and isinstance(file := stored.get("output_file_path"), str):
        stored = stored | {"output_path": Path(file).parent, "output_file_name": Path(file).name}
        del stored["output_file_path"]
    overridden = overridden_by(typed)
    if [typed.get(name) for name in ACCELERATOR_FIELDS if name in typed] in (["cache_dit"], ["cache-dit"]):
        overridden -= {"cache_config", "cache_dit_config"}  # typing only the backend keeps the file's settings
    if not is_media and _picks_a_plan(typed, stored.get("cache_plan")):
        overridden.remove("cache_plan")
    kept = {name: value for name, value in stored.items() if name not in overridden}
    if files and "diffusers_kwargs" not in typed:
        kept = _with_files(kept, files, replaces=True)
    for name, value in kept.items():
        if is_media and NOT_STORED in json.dumps(value) and name not in ("prompt", "negative_prompt"):
            raise RequestError(f"came from memory, so {path} does not hold it; give it again", name)
    return (_keep_cfg_off(kept, typed) if is_media else kept) | typed


def overridden_by(names: Collection[str]) -> set[str]:
    """Return the options that must not be inherited beside `names`: those themselves, and the related ones."""
    return {*names, *(other for name in names for other in _OVERRIDES.get(name, ()))}


def stored_flags(config: ConfigFile | None) -> dict[str, object]:
    """Return all that a JSON or YAML config file sets, without checking the names."""
    if config is None or config.is_media or not isinstance(config.data, dict):
        return {}
    return {field_name(key): value for key, value in config.data.items()}


def _with_files(values: dict[str, object], files: Sequence[tuple[str, str]], replaces: bool) -> dict[str, object]:
    """Add the files of --media to diffusers_kwargs. A name that is repeated gets a list."""
    if not isinstance(extras := values.get("diffusers_kwargs") or {}, dict):
        raise RequestError("should be a map of the pipeline's arguments", "diffusers_kwargs")
    lists = {name: [file for other, file in files if other == name] for name, _ in files}
    if not replaces and (twice := lists.keys() & extras.keys()):
        raise RequestError(f"{min(twice)} is given twice, also by --media; drop one", "diffusers_kwargs")
    return values | {"diffusers_kwargs": extras | {name: each if each[1:] else each[0] for name, each in lists.items()}}


def _keep_cfg_off(record: dict[str, object], typed: dict[str, object]) -> dict[str, object]:
    """Turn true CFG off for a record with no negative prompt, as the checkpoint's default one would turn it on."""
    extras = record.get("diffusers_kwargs")
    names = [*record, *typed, *(extras if isinstance(extras, dict) else ())]
    is_off = "true_cfg_scale" in record and not any(name.startswith("negative_prompt") for name in names)
    return record | {"true_cfg_scale": 1.0} if is_off else record


def _picks_a_plan(typed: dict[str, object], plans: object) -> bool:
    """Return whether a typed speedup chooses among the file's plans, and so must not override them."""
    if plans is None or typed.keys() & ACCELERATOR_FIELDS != {"speedup"}:
        return False
    with suppress(RequestError):  # a bad speedup is refused later, and a replaced plan need not open
        return Request.parse({"speedup": typed["speedup"]}).speedup != 1 and isinstance(load_plans(plans), PlanSet)
    return False


def field_name(key: object) -> str:
    return str(key).strip().lstrip("-").replace("-", "_")


def stored_options(config: ConfigFile, fields: Collection[str] | None) -> dict[str, object]:
    """Return the file's options by field name. With `fields`, any other name is refused."""
    path, problems = config.path, Problems()
    if not isinstance(config.data, dict):
        raise RequestError(f"{path} is not a map of flag names to values; write it as one", "config")
    if config.is_media:
        fields = _ALLOWED_IN_MEDIA & {*(fields or ())}
    options: dict[str, object] = {}
    for key, value in config.data.items():
        name = field_name(key)
        if name == "no_save_output" and isinstance(value, bool):
            name, value = "save_output", not value
        if fields is not None and name not in fields:
            hint = hint_for_key(name, value, fields)
            problems.add(RequestError(f"{path} sets {key}, which is no option here; {hint}", "config"))
        elif name in options:
            problems.add(RequestError(f"{path} sets {name} twice; keep one", "config"))
        options[name] = value
    problems.raise_all()
    return options
