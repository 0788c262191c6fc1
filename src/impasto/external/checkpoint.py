"""Finds the adapter for an external model's folder, and validates all that it can before the model's code runs."""

import hashlib
import inspect
import os
import pkgutil
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from impasto.errors import ModelError, RequestError, one_line
from impasto.external.api import ExternalModel
from impasto.external.builtin import BUILTINS
from impasto.models import demo, modular
from impasto.models.checkpoint import INDEX, Checkpoint
from impasto.models.families import Family
from impasto.models.presets import Preset
from impasto.options import PARALLEL_FIELDS, ModelOptions
from impasto.utils.extras import version_of

_ENTRY_POINT_GROUP = "impasto.models"
# The load options that apply to an external model. All others are refused, so a new one is never silently ignored.
_SUPPORTED_OPTIONS = (
    *("model_path", "code_path", "trust_remote_code", "served_model_name"),
    *("device", "dit_precision", "batching_max_size", "warmup_request"),
)
_USE_WORKER_PYTHON = "give --worker-python the Python of an environment that has it"


def open_checkpoint(options: ModelOptions) -> Checkpoint:
    """Open `model_path` as an external model if an adapter recognizes it, and else as a diffusers checkpoint."""
    folder = Path(os.path.expanduser(options.model_path))
    is_pipeline = options.model_path == demo.NAME or any(os.path.isfile(folder / i) for i in (INDEX, modular.INDEX))
    if not is_pipeline and os.path.isdir(folder) and (adapter := _adapter_for(folder)):
        return ExternalCheckpoint(options, adapter)
    for adapter in () if is_pipeline or os.path.exists(folder) else _adapters()[0]:
        if (adapter.hub_id or "").lower() == options.model_path.lower():
            remedy = f"run `hf download {adapter.hub_id} --local-dir FOLDER`, and give that"
            raise ModelError(f"{options.model_path} is not a diffusers pipeline, and needs a local folder; {remedy}")
    if options.code_path is not None:
        cause = f"{options.model_path} is not a folder that an adapter recognizes"
        raise RequestError(f"{cause}; download the model's files into one, or drop it", "code_path")
    return Checkpoint(options)


class ExternalCheckpoint(Checkpoint):
    """The checkpoint of an external model. It has no diffusers components, and its adapter is its `pipeline_class`."""

    def __init__(self, options: ModelOptions, adapter: type[ExternalModel]) -> None:
        self.pipeline_class = self.adapter = adapter
        super().__init__(options)

    def _read_configuration(self) -> None:
        adapter = self.adapter
        self.is_modular, self.index, self.components, self.scheduler = False, {}, {}, ("", {})
        self.family = Family(adapter.__name__, size_step=adapter.size_step)
        self._local = self._configs = Path(self.name).expanduser().absolute()
        for check in (self._check_options, self._check_files, self._check_code, self._check_environment):
            check()
        self.precision = self.options.dit_precision or adapter.precisions[0]
        with self.loading():
            self.preset = Preset("the model's adapter", dict(adapter.defaults(self.folder)))

    @cached_property
    def files(self) -> list[Path]:
        return sorted({file for pattern in self.adapter.files for file in self.folder.glob(pattern) if file.is_file()})

    @cached_property
    def denoiser_files(self) -> list[Path]:
        return [file for file in self.files if file.suffix == ".safetensors"]

    @cached_property
    def fingerprint(self) -> str:
        if self.denoiser_files:
            return super().fingerprint
        digest = hashlib.sha256(self.adapter.__name__.encode())
        for file in self.files:  # only safetensors can be sampled, so hash other formats whole
            with self.loading(), file.open("rb") as contents:
                hashlib.file_digest(contents, lambda: digest)
        return digest.hexdigest()[:16]

    @contextmanager
    def loading(self) -> Iterator[None]:
        with super().loading():
            try:
                yield
            except ModuleNotFoundError as error:
                cause = f"{self.adapter.__name__} imports {error.name}, which {sys.executable} lacks"
                raise ModelError(f"{cause}; install it there, or {_USE_WORKER_PYTHON}") from error

    def _check_options(self) -> None:
        name = self.adapter.__name__
        for field, value in self.options:
            harmless = field in PARALLEL_FIELDS and field not in self.options.parallel_fields
            harmless |= value is False and field.endswith("offload")
            if not harmless and field not in _SUPPORTED_OPTIONS and value != ModelOptions.model_fields[field].default:
                raise RequestError(f"{name} is not a diffusers pipeline, and cannot apply it; drop it", field)
        if self.options.dit_precision not in (None, *self.adapter.precisions):
            raise RequestError(f"{name} runs only in {' or '.join(self.adapter.precisions)}; drop it", "dit_precision")

    def _check_files(self) -> None:
        if missing := [pattern for pattern in self.adapter.files if not any(self.folder.glob(pattern))]:
            download = f"run `hf download {self.adapter.hub_id} --local-dir {shlex.quote(self.name)}`"
            remedy = download if self.adapter.hub_id else "put the model's files there"
            raise ModelError(f"the folder {self.name} has no {', '.join(missing)}; {remedy}")

    def _check_code(self) -> None:
        name, file, code = self.adapter.__name__, self.adapter.code_file, self.options.code_path
        if file is None:
            if code is not None:
                raise RequestError(f"{name} needs no checkout; drop it", "code_path")
            return
        if code is None or not os.path.isfile(code / file):
            cause = f"{code} has no {file}" if code else f"is needed, as {name} runs on its upstream code"
            raise RequestError(f"{cause}; give a checkout of {self.adapter.code_source}", "code_path")
        if not self.options.trust_remote_code:
            raise ModelError(f"{name} would run the code in {code}; if you trust its authors, pass --trust-remote-code")

    def _check_environment(self) -> None:
        for wanted in map(Requirement, self.adapter.requires):
            found = version_of(wanted.name)
            if found is None or not wanted.specifier.contains(found, prereleases=True):
                cause = f"{self.adapter.__name__} needs {wanted}, and {sys.executable} has {found or 'none'}"
                raise ModelError(f"{cause}; {_USE_WORKER_PYTHON}")


def _adapter_for(folder: Path) -> type[ExternalModel] | None:
    """Return the first adapter that recognizes the folder. Broken adapters are reported only if none does."""
    adapters, errors = _adapters()
    for adapter in adapters:
        try:
            if adapter.recognizes(folder):
                return adapter
        except Exception as error:
            errors.append(f"{adapter.__name__} cannot read it ({one_line(error, 200)})")
    if errors:
        raise ModelError(f"no adapter knows {folder}, and {'; '.join(errors)}; repair that, or give another model")
    return None


def _adapters() -> tuple[list[type[ExternalModel]], list[str]]:
    """Return the adapters, a user's before the built-in ones, and an error phrase for each broken entry point."""
    builtins = [pkgutil.resolve_name(path) for path in BUILTINS]
    errors, registered = [], []
    for entry in metadata.entry_points(group=_ENTRY_POINT_GROUP):
        try:
            if not issubclass(found := entry.load(), ExternalModel) or inspect.isabstract(found):
                raise TypeError("it is not a concrete subclass of ExternalModel")
            registered.append(found)
        except Exception as error:
            errors.append(f"{entry.value} cannot be imported ({one_line(error, 200)})")
    own = [each for each in _subclasses(ExternalModel) if not (each in builtins or inspect.isabstract(each))]
    return list(dict.fromkeys([*registered, *own, *builtins])), errors


def _subclasses(adapter: Any) -> Iterator[type[ExternalModel]]:
    for child in reversed(adapter.__subclasses__()):  # the newest and most derived first
        yield from _subclasses(child)
        yield child
