"""LoRAs: which ones a request means. None of it needs the model's weights."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import safetensors

from impasto.errors import RequestError, one_line, suggestion
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for
from impasto.models.sources import is_hub_id
from impasto.request import LORA_FIELDS, Request

MAX_SCALE = 100
_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Lora:
    """A file as it is now: once it is written again, it is another LoRA."""

    file: Path
    stamp: tuple[int, int]


def loras_of(request: Request) -> dict[Lora, float]:
    """The LoRAs of an admitted request, with their scales."""
    sources = request.lora_path or []
    names = request.lora_weight_name or [""] * len(sources)
    return {_find(*entry): scale for *entry, scale in zip(sources, names, request.lora_scale or [], strict=True)}


class LoraRegistry:
    def __init__(self, checkpoint: Checkpoint, defaults: Mapping[str, Any]) -> None:
        self._checkpoint = checkpoint
        self._nicknames: dict[str, tuple[str, str]] = {}
        self._early: dict[Lora, None] = {}
        self._closed = False
        self._defaults = Request()
        self._defaults = self.admit(Request.parse(defaults))

    def close(self) -> list[Lora]:
        """The LoRAs admitted so far, to load with the model. A compiled model takes no others after this."""
        self._closed = True
        return list(self._early)

    def admit(self, request: Request) -> Request:
        """The request with a file and a scale for each LoRA, so that it means the same to any engine."""
        _refuse_second_scale(request)
        if not (chosen := self._choose(request)):
            for field in LORA_FIELDS[1:]:
                if getattr(request, field):
                    raise RequestError("there is no LoRA to apply it to; give lora_path, or drop it", field)
            return request
        inherits = request.lora_path is None and request.lora_nickname is None
        scales = request.lora_scale or (self._defaults.lora_scale if inherits else None) or [1.0]
        scales = _one_each(scales * len(chosen) if len(scales) == 1 else scales, len(chosen), "lora_scale")
        if max(map(abs, scales)) > MAX_SCALE:
            raise RequestError(f"is outside the limits of -{MAX_SCALE} and {MAX_SCALE}; 1 is usual", "lora_scale")
        sources, names = map(list, zip(*chosen, strict=True))
        admitted = request.but(
            lora_path=sources, lora_weight_name=names if any(names) else None, lora_scale=scales, lora_nickname=None
        )
        self._check(list(loras_of(admitted)), len(chosen))
        if request.lora_path and request.lora_nickname:
            nicknames = _one_each(request.lora_nickname, len(chosen), "lora_nickname")
            if len(set(nicknames)) < len(nicknames):
                raise RequestError("gives two LoRAs one name; change one", "lora_nickname")
            self._nicknames.update(zip(nicknames, chosen, strict=True))
        return admitted

    def _choose(self, request: Request) -> list[tuple[str, str]]:
        if request.lora_path == []:
            return []
        if request.lora_path:
            self._require_support()
            names = request.lora_weight_name or [""] * len(request.lora_path)
            names = _one_each(names, len(request.lora_path), "lora_weight_name")
            return list(map(_settle, request.lora_path, names))
        if request.lora_weight_name:
            raise RequestError("names a file within lora_path; give that too", "lora_weight_name")
        if request.lora_nickname is not None:
            return list(map(self._named, request.lora_nickname))
        sources = self._defaults.lora_path or []
        return list(zip(sources, self._defaults.lora_weight_name or [""] * len(sources), strict=True))

    def _named(self, nickname: str) -> tuple[str, str]:
        if nickname not in self._nicknames:
            hint = suggestion(nickname, list(self._nicknames), "give it once together with lora_path")
            raise RequestError(f"no LoRA is named {nickname}; {hint}", "lora_nickname")
        return self._nicknames[nickname]

    def _require_support(self) -> None:
        pipeline_class, denoisers = self._checkpoint.pipeline_class, parts_for(self._checkpoint, "denoiser").values()
        direct = denoisers and all(hasattr(found, "load_lora_adapter") for found in denoisers)
        if not (direct or hasattr(pipeline_class, "load_lora_weights")):
            raise RequestError(f"diffusers cannot load a LoRA into {pipeline_class.__name__}; drop it", "lora_path")

    def _check(self, loras: list[Lora], count: int) -> None:
        if len(loras) < count:
            raise RequestError("names one LoRA twice; give it once, with the sum of the scales", "lora_path")
        for lora in loras:
            if not self._closed:
                self._early[lora] = None
            elif (option := self._checkpoint.options.compiling_option) and lora not in self._early:
                cure = f"give it when loading, or drop {option}"
                raise RequestError(f"{lora.file} is not among the LoRAs that were compiled in; {cure}", "lora_path")


def _one_each(values: list[Any], count: int, field: str) -> list[Any]:
    if len(values) != count:
        raise RequestError(f"has {len(values)} for {count} LoRAs; give one for each", field)
    return values


def _refuse_second_scale(request: Request) -> None:
    """Diffusers multiplies this one into the shared layers and divides it out again, which leaves a trace."""
    for key, value in (request.diffusers_kwargs or {}).items():
        if key.endswith("attention_kwargs") and isinstance(value, Mapping) and "scale" in value:
            raise RequestError(f"the scale in {key} is a LoRA's; give lora_scale instead", "diffusers_kwargs")


def _settle(source: str, name: str) -> tuple[str, str]:
    """A local file and no name, or a hub id and the name of a file that is now in the cache."""
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        if name:
            raise RequestError(f"is for a folder or hub id, and {source} is a file; leave it empty", "lora_weight_name")
        source = os.path.abspath(path)
    elif source and os.path.isdir(path):
        source, name = os.path.abspath(path / (name or _only_file(source, os.listdir(path)))), ""
    elif is_hub_id(source) and not source.endswith(_SUFFIX):
        try:
            name = name or _only_file(source, hub.list_repo_files(source))
            if name.endswith(_SUFFIX):
                hub.hf_hub_download(source, name)
        except RequestError:
            raise
        except Exception as error:
            cure = "give a file, a folder, or a hub id that you can reach"
            raise RequestError(f"cannot get {source} ({one_line(error, 200)}); {cure}", "lora_path") from error
    else:
        raise RequestError(f"{source!r} is no file, folder or hub id; check the path", "lora_path")
    if not (name or source).endswith(_SUFFIX):
        raise RequestError(f"{name or source} is not a {_SUFFIX} file; convert it to one", "lora_path")
    _check_header(_find(source, name).file)
    return source, name


def _only_file(source: str, files: list[str]) -> str:
    found = sorted(file for file in files if file.endswith(_SUFFIX))
    if not found:
        raise RequestError(f"{source} holds no {_SUFFIX} file; check the path", "lora_path")
    if len(found) > 1:
        raise RequestError(f"{source} holds {one_line(', '.join(found), 200)}; name one", "lora_weight_name")
    return found[0]


def _find(source: str, name: str) -> Lora:
    try:
        file = Path(hub.hf_hub_download(source, name, local_files_only=True) if name else source)
        status = file.stat()
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read {name or source} ({one_line(error)}); check the path", "lora_path") from error
    return Lora(file, (status.st_mtime_ns, status.st_size))


def _check_header(file: Path) -> None:
    try:
        with safetensors.safe_open(file, "pt") as tensors:
            keys = tensors.keys()
    except (OSError, safetensors.SafetensorError) as error:
        raise RequestError(f"cannot read {file} ({one_line(error)}); check the file", "lora_path") from error
    if not any("lora" in key for key in keys):
        raise RequestError(f"{file} holds no LoRA weights; give a LoRA", "lora_path")
