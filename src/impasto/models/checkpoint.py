"""A model's files, and all that can be known of it before its weights are loaded."""

import hashlib
import inspect
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub as hub
import safetensors
import torch
from diffusers.utils.dynamic_modules_utils import get_class_from_dynamic_module

from impasto.errors import ImpastoError, ModelError, RequestError
from impasto.models import demo, modular, sources
from impasto.models.families import family_of
from impasto.options import ModelOptions

INDEX = "model_index.json"
_CONFIG_FILES = (INDEX, modular.INDEX, modular.BLOCKS_CONFIG, "*scheduler_config.json", "transformer/config.json")
VAE_NAMES = ("vae", "movq", "vqvae", "vqgan")


class Checkpoint:
    """Making one reads, and if need be downloads, only small configuration files."""

    def __init__(self, options: ModelOptions) -> None:
        self.options = options
        self.name = options.model_path
        self.served_name = options.served_model_name or self.name
        self.is_demo = self.name == demo.NAME
        self.defaults = demo.DEFAULTS if self.is_demo else {}
        self._revision = options.revision
        self._local = _local_folder(options)
        self.on_hub = self._local is None
        self.two_stages = options.upsampler_path is not None
        self._read_configuration()

    def _read_configuration(self) -> None:
        with self.loading():
            self._configs = self._local or self._download(*_CONFIG_FILES)
            self.is_modular = not (self._configs / INDEX).is_file() and (self._configs / modular.INDEX).is_file()
            self.index = modular.read_index(self._configs) if self.is_modular else self._read_index()
            self.components = {
                name: entry
                for name, entry in self.index.items()
                if not name.startswith("_") and isinstance(entry, list) and len(entry) == 2 and _all_text(entry)
            }
            self.pipeline_class = self._pipeline_class()
            self.scheduler = self._scheduler()
        self.family = family_of(self.pipeline_class.__name__, self.index)
        if self.two_stages and (self.is_modular or not self.family.has_second_stage):
            raise RequestError(f"{self.pipeline_class.__name__} has no second stage; drop it", "upsampler_path")

    @contextmanager
    def loading(self) -> Iterator[None]:
        with sources.loading(self.name, is_local=not self.on_hub):
            try:
                yield
            except hub.errors.RevisionNotFoundError as error:
                raise ModelError(f"{self.name} has no revision {self.options.revision}; check --revision") from error
            except Exception as error:
                asks_trust = "trust_remote_code" in str(error) and not isinstance(error, ImpastoError)
                if asks_trust and not self.options.trust_remote_code:
                    raise self._untrusted() from error
                raise

    @cached_property
    def folder(self) -> Path:
        """The whole checkpoint, downloaded if need be."""
        if self._local:
            return self._local
        with self.loading():
            if self._brings_code or self.is_modular:
                return self._download("*.json", "*.py", *(f"{name}/*" for name in self.components))
            return Path(self.pipeline_class.download(self.name, revision=self._revision, variant=self.options.variant))

    @cached_property
    def denoiser_files(self) -> list[Path]:
        variant = rf"\.{self.options.variant}" if self.options.variant else ""
        stem = re.compile(rf"diffusion_pytorch_model({variant})?(-\d+-of-\d+)?")
        files: list[Path] = []
        for name in sorted(set(self.components) - set(VAE_NAMES)):
            folder = self.folder / name if (self.folder / name).is_dir() else self.folder
            found = [file for file in sorted(folder.iterdir()) if stem.fullmatch(file.stem) and file not in files]
            found = [file for file in found if variant in re.escape(file.name)] or found
            files += [f for f in found if f.suffix == ".safetensors"] or [f for f in found if f.suffix == ".bin"]
        return files

    @cached_property
    def fingerprint(self) -> str:
        """Names the weights, wherever the folder lies and at whatever precision they are loaded."""
        with self.loading():
            samples = sorted(sample for file in self.denoiser_files for sample in _sample_weights(file))
        if sources := self.options.transformer_weights_path:
            files = [Path(os.path.expanduser(source)) for source in sources]
            samples = [(file.name, [file.stat().st_size if file.is_file() else 0]) for file in files]
        # With no weights of its own, a modular index is named by the repositories that it points to.
        return hashlib.sha256(json.dumps(samples or self.index).encode()).hexdigest()[:16]

    def config_of(self, component: str) -> dict[str, Any]:
        file = self._configs / component / "config.json"
        with self.loading():
            return dict(json.loads(file.read_bytes())) if file.is_file() else {}

    def _download(self, *patterns: str) -> Path:
        snapshot = Path(hub.snapshot_download(self.name, revision=self._revision, allow_patterns=list(patterns)))
        self._revision = snapshot.name  # the commit, so that the weights belong to the configuration that was read
        return snapshot

    def _read_index(self) -> dict[str, Any]:
        if not (self._configs / INDEX).is_file():
            cure = "give a pipeline that diffusers' save_pretrained wrote, or a folder that an installed adapter knows"
            raise ModelError(f"{self.name} has no {INDEX}; {cure}")
        index = json.loads((self._configs / INDEX).read_bytes())
        if not isinstance(index, dict) or "_class_name" not in index:
            raise ValueError(f"{INDEX} has no _class_name")
        return index

    @cached_property
    def _brings_code(self) -> bool:
        name = self.index["_class_name"]
        stock = {"diffusers", "transformers"}
        libraries = {library for library, _ in self.components.values()} - stock
        stock_pipeline = isinstance(name, str) and hasattr(diffusers, name)
        if self.is_modular and modular.has_own_blocks(self._configs):
            return True
        return not (stock_pipeline and all(hasattr(diffusers.pipelines, library) for library in libraries))

    def _pipeline_class(self) -> Any:
        name = self.index["_class_name"]
        if self._brings_code and not self.options.trust_remote_code:
            raise self._untrusted()
        if isinstance(name, str) and hasattr(diffusers, name):
            found = getattr(diffusers, name)
        else:
            module, name = ("pipeline", name) if isinstance(name, str) else name
            found = get_class_from_dynamic_module(
                str(self.folder), f"{module}.py", class_name=name, trust_remote_code=True
            )
        if self.is_modular:
            return modular.pipeline_class(found, self.folder if self._brings_code else self._configs)
        if not (isinstance(found, type) and issubclass(found, diffusers.DiffusionPipeline)):
            raise ModelError(f"{self.name} names {name}, which is not a DiffusionPipeline; give a model that is one")
        return found

    def _untrusted(self) -> ModelError:
        return ModelError(
            f"{self.name} needs code that diffusers {diffusers.__version__} does not have; "
            "if the model brings its own and you trust its authors, pass --trust-remote-code"
        )

    def _scheduler(self) -> tuple[str, dict[str, Any]]:
        """The scheduler's class name and its settings, defaults included."""
        if "scheduler" not in self.components:
            return "", {}
        name = self.components["scheduler"][1]
        folder = self._configs / "scheduler" if (self._configs / "scheduler").is_dir() else self._configs
        if self.is_modular and not (folder / "scheduler_config.json").is_file():
            source, subfolder, revision = self.index["_source_of_scheduler"]
            saved = getattr(diffusers, name).load_config(source, subfolder=subfolder, revision=revision)
        else:
            saved = json.loads((folder / "scheduler_config.json").read_bytes())
        if not hasattr(diffusers, name):
            return name, {key: value for key, value in saved.items() if not key.startswith("_")}
        parameters = inspect.signature(getattr(diffusers, name)).parameters.values()
        settings = {p.name: saved.get(p.name, p.default) for p in parameters if p.default is not p.empty}
        return name, json.loads(json.dumps(settings, default=str))


def _all_text(values: list[Any]) -> bool:
    return all(isinstance(value, str) for value in values)


def _local_folder(options: ModelOptions) -> Path | None:
    name = options.model_path
    folder = demo.FOLDER if name == demo.NAME else Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        if options.revision is not None:
            raise RequestError(f"applies to hub ids, and {name} is a folder; drop it", "revision")
        return folder
    if os.path.exists(folder) or not sources.is_hub_id(name, needs_owner=False):
        raise ModelError(f"the model {name} is not a folder; give a folder with a {INDEX}, a hub id, or demo")
    return None


def _sample_weights(file: Path) -> Iterator[tuple[str, list[float]]]:
    """The first few values of every tensor, rounded so that an fp16 variant or a wider copy gives the same."""

    def head(tensor: torch.Tensor) -> list[float]:
        return tensor.flatten()[:8].to(torch.float16).to(torch.bfloat16).tolist()

    if file.suffix == ".bin":
        yield from ((key, head(tensor)) for key, tensor in torch.load(file, "cpu", weights_only=True).items())
        return
    with safetensors.safe_open(file, "pt") as tensors:
        yield from ((key, head(tensors.get_tensor(key))) for key in tensors.keys())  # noqa: SIM118 (not a dict)
