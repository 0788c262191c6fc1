"""A model's files, and everything that can be known about the model before its weights are loaded."""

import inspect
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import diffusers
import huggingface_hub as hub
import torch
from diffusers.utils.dynamic_modules_utils import get_class_from_dynamic_module

from impasto.errors import ImpastoError, ImpastoWarning, ModelError, RequestError
from impasto.models import demo, modular, pipeline_classes, sources
from impasto.models.controls.pipelines import COMPONENTS as CONTROL_COMPONENTS
from impasto.models.denoiser_names import unwanted_denoiser
from impasto.models.devices import choose_device
from impasto.models.families import family_of
from impasto.models.formats.files import SUFFIXES, digest, open_file, samples_of
from impasto.models.presets import Preset, preset_for
from impasto.options import ModelOptions

if TYPE_CHECKING:
    from impasto.models.controls.attachments import Attachments
    from impasto.models.formats.replacements import Replacements, WeightSource

INDEX = "model_index.json"
_CONFIG_FILES = (INDEX, modular.INDEX, modular.BLOCKS_CONFIG, "*scheduler_config.json", "config.json", "*/config.json")
VAE_NAMES = ("vae", "movq", "vqvae", "vqgan")


class Checkpoint:
    """A model's configuration and the location of its weights. Creating one downloads only small config files."""

    is_for_another_gpu = False  # set when only planning memory, so that the local device does not limit options
    makes_own_scheduler = False  # set if the index names a scheduler that has no folder
    left_out: str | None = None  # a component of the index that is neither downloaded nor loaded
    pipeline: Any = None  # the user's own, for a pipeline in memory
    objects: Mapping[str, Any] = MappingProxyType({})  # its components, by name
    state_id = ""  # tells apart the states of such a pipeline, which no file describes

    def __init__(self, options: ModelOptions) -> None:
        self.options = options
        self.name = options.model_path
        self.served_name = options.served_model_name or self.name
        self.is_file = self.name.endswith(SUFFIXES) and not os.path.isdir(self.name)
        if options.base_model and not self.is_file:
            cause = f"is for a model_path that is a single file, and {self.name} is none"
            raise RequestError(f"{cause}; drop it", "base_model")
        if self.is_file and not sources.is_file(self.name):
            raise ModelError(f"the model {self.name} is not a file; give one, or OWNER/REPOSITORY/FILE on the hub")
        self.base = (options.base_model or _guess_base(self.name)) if self.is_file else self.name  # has the configs
        self.is_demo = self.base == demo.NAME
        self._revision = options.revision
        self._local = _local_folder(self.base, options.revision)
        self.on_hub = self._local is None
        self.two_stages = options.upsampler_path is not None
        self._read_configuration()

    def _read_configuration(self) -> None:
        named = self.options.pipeline_class_name and pipeline_classes.named_class(self.options.pipeline_class_name)
        with self.loading():
            self._configs = self._local or self._download(*_CONFIG_FILES)
            self.is_modular = not (self._configs / INDEX).is_file() and (self._configs / modular.INDEX).is_file()
            if named:
                self.is_modular = self._is_modular_for(named)
            self.index = modular.read_index(self._configs) if self.is_modular else self._read_index()
            self.components = {
                name: entry
                for name, entry in self.index.items()
                if not name.startswith("_") and isinstance(entry, list) and list(map(type, entry)) == [str, str]
            }
            if named:
                self._use_named_class(named)
            files = [*(self.options.transformer_weights_path or ()), *([self.name] if self.is_file else ())]
            if left_out := unwanted_denoiser(files, self.components):
                self.left_out = left_out
                del self.components[left_out]
            self.pipeline_class = self._pipeline_class()
            self._stored_scheduler = self._read_scheduler()
        self.family = family_of(self.pipeline_class.__name__, self.index)
        self._check_two_stages()

    def check_own_options(self) -> None:
        """Refuse the load options that this kind of checkpoint cannot take, whatever the model is."""

    def check_loras(self) -> None:
        """Refuse `lora_path` if this kind of checkpoint cannot take it."""

    def _check_two_stages(self) -> None:
        if self.two_stages and (self.is_modular or not self.family.has_second_stage):
            raise RequestError(f"{self.pipeline_class.__name__} has no second stage; drop it", "upsampler_path")

    @property
    def device(self) -> torch.device | None:
        """The device that the options are checked for. None is a recent CUDA GPU on another machine."""
        return None if self.is_for_another_gpu else choose_device(self.options.device)

    @property
    def vae_names(self) -> list[str]:
        return [name for name in self.components if name in VAE_NAMES]

    @cached_property
    def scheduler(self) -> tuple[str, dict[str, Any]]:
        """The scheduler's class name and all its settings, including defaults and an all-in-one file's overrides."""
        name = self._stored_scheduler[0]
        if self.makes_own_scheduler or not hasattr(diffusers, name):
            return name, self.scheduler_config
        return name, settings_of(getattr(diffusers, name), self.scheduler_config)

    @cached_property
    def scheduler_config(self) -> dict[str, Any]:
        """The scheduler's config as stored. It may omit settings, and have some that only other classes take."""
        return self._stored_scheduler[1] | (self.replacements.scheduler_settings if self.is_file else {})

    @cached_property
    def preset(self) -> Preset:
        """The settings that these weights were made for, where they are not the pipeline's defaults."""
        files = self.options.transformer_weights_path or ([self.name] if self.is_file else [])
        base = self.options.base_model if self.is_file else self.name
        return preset_for(self.pipeline_class.__name__, self.index, self.config_of("transformer"), base, files)

    @property
    def defaults(self) -> Mapping[str, Any]:
        return self.preset.values

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Turn any error while reading this model into a one-line ModelError."""
        with sources.loading(self.base, is_local=not self.on_hub):
            try:
                yield
            except hub.errors.RevisionNotFoundError as error:
                raise ModelError(f"{self.base} has no revision {self.options.revision}; check --revision") from error
            except Exception as error:
                asks_trust = "trust_remote_code" in str(error) and not isinstance(error, ImpastoError)
                if asks_trust and not self.options.trust_remote_code:
                    raise self._untrusted_code_error() from error
                raise

    @cached_property
    def weight_sources(self) -> list["WeightSource"]:
        """The weight files that the options name, validated without downloading them."""
        from impasto.models.formats.replacements import weight_sources

        return weight_sources(self)

    @cached_property
    def replacements(self) -> "Replacements":
        """The components that weight files replace. Reading this downloads the files that are on the hub."""
        from impasto.models.formats.replacements import find_replacements

        return find_replacements(self)

    @cached_property
    def attachments(self) -> "Attachments":
        """What the options attach to the model. Reading this downloads all of it but the weights in folders."""
        from impasto.models.controls.attachments import Attachments

        return Attachments(self)

    @property
    def component_classes(self) -> dict[str, str]:
        """The name of each component's class, including the components that are attached."""
        attached = {name: type(module).__name__ for name, module in self.attachments.skeletons.items()}
        return {name: entry[1] for name, entry in self.components.items()} | attached

    @cached_property
    def variant(self) -> str | None:
        """The weight variant to load: the requested one, or else that of a component with no plain weights."""
        if self.options.variant or self.is_demo:
            return self.options.variant
        with self.loading():
            files = [name for name in self._file_names() if name.partition("/")[0] not in self.replacements.whole]
        return sources.needed_variant(files)

    @cached_property
    def folder(self) -> Path:
        """The base model's folder, downloaded if need be, less the weights of components that a file replaces."""
        if self._local:
            return self._local
        replaced = self.replacements.whole
        with self.loading():
            if self._needs_remote_code or self.is_modular:
                return self._download("*.json", "*.py", *(f"{n}/*" for n in self.components if n not in replaced))
            passed = dict.fromkeys(replaced)  # diffusers leaves out the components that it is given
            folder = self.pipeline_class.download(
                self.base,
                revision=self._revision,
                variant=self.variant,
                local_files_only=hub.constants.HF_HUB_OFFLINE,  # or diffusers warns that it cannot reach the hub
                **passed,
            )
        return Path(folder)

    def folder_of(self, component: str) -> Path:
        """Return a component's folder, which in old checkpoints without subfolders is the model's own."""
        return self.folder / component if (self.folder / component).is_dir() else self.folder

    def weight_files(self, component: str) -> list[Path]:
        """Return the files from which diffusers or transformers would load a component."""
        folder = self.folder_of(component)
        return [folder / name for name in sources.weight_names(os.listdir(folder), self.variant)]

    def stored_bytes(self, component: str) -> int:
        """Return the size of a component's weight files without downloading them, or 0 if that is not known."""
        if self.on_hub:
            sizes = sources.hub_file_sizes(self.base, self.options.revision)
        else:
            files = (file for file in self.folder.glob("*/*") if file.is_file())
            sizes = {file.relative_to(self.folder).as_posix(): file.stat().st_size for file in files}
        own = {path.partition("/")[2]: size for path, size in sizes.items() if path.startswith(f"{component}/")}
        variants = (self.options.variant, *sources.PRECISIONS)
        names = next(filter(None, (sources.weight_names(own, variant) for variant in variants)), [])
        return sum(own[name] for name in names)

    @cached_property
    def denoiser_files(self) -> list[Path]:
        """The base model's files for its denoisers and their helper models, less those that a file replaces."""
        names = sorted(set(self.components) - {*VAE_NAMES, *self.replacements.whole})
        files = dict.fromkeys(file for name in names for file in self.weight_files(name))
        return [file for file in files if file.name.startswith("diffusion_pytorch_model")]

    @cached_property
    def fingerprint(self) -> str:
        """A hash that identifies the denoiser's weights, regardless of their path and their precision once loaded."""
        found = self.replacements.sources
        files = [source.fetch() for name, source in found.items() if "encoder" not in name and "vae" not in name]
        with self.loading():
            samples: list[object] = [*samples_of(self.denoiser_files), *(samples_of([file]) for file in files)]
        # A modular index with no weights of its own is identified by the repositories that it points to.
        return digest(samples or self.index)

    def has_fingerprint(self, fingerprint: str) -> bool:
        """Whether `fingerprint` matches. Older cache plans, which hash a weight file's name and size, match too."""
        files = [Path(os.path.expanduser(source)) for source in self.options.transformer_weights_path or ()]
        by_name = [(file.name, [file.stat().st_size if file.is_file() else 0]) for file in files]
        return fingerprint == self.fingerprint or (bool(files) and fingerprint == digest(by_name))

    def config_of(self, component: str) -> dict[str, Any]:
        file = self._configs / component / "config.json"
        with self.loading():
            return dict(json.loads(file.read_bytes())) if file.is_file() else {}

    def _download(self, *patterns: str) -> Path:
        snapshot = Path(hub.snapshot_download(self.base, revision=self._revision, allow_patterns=list(patterns)))
        self._revision = snapshot.name  # the commit, so that the weights belong to the configuration that was read
        return snapshot

    def _file_names(self) -> list[str]:
        """List the base model's repository. Offline, only the cached files can be loaded, so those are listed."""
        if self.on_hub:
            with suppress(*sources.HUB_UNREACHABLE):
                return [file.rfilename for file in hub.model_info(self.base, revision=self._revision).siblings or ()]
        files = (file for pattern in ("*", "*/*") for file in self._configs.glob(pattern))
        return [file.relative_to(self._configs).as_posix() for file in files]

    @property
    def _code_folder(self) -> Path:
        return self._local or self._download("*.json", "*.py")

    def _read_index(self) -> dict[str, Any]:
        if not (self._configs / INDEX).is_file():
            either = "a pipeline that diffusers' save_pretrained wrote, or a folder that an installed adapter knows"
            raise ModelError(f"{self.base} has no {INDEX}; give {either}")
        index = json.loads((self._configs / INDEX).read_bytes())
        if not isinstance(index, dict) or "_class_name" not in index:
            raise ValueError(f"{INDEX} has no _class_name")
        return index

    def _is_modular_for(self, named: type) -> bool:
        """Return whether a class is modular. Refuse it if the model has only the other kind of index."""
        is_modular = issubclass(named, diffusers.ModularPipeline)
        needed, other = (modular.INDEX, INDEX) if is_modular else (INDEX, modular.INDEX)
        if (self._configs / other).is_file() and not (self._configs / needed).is_file():
            cause = f"{named.__name__} needs a {needed}, and {self.base} has only a {other}"
            raise RequestError(f"{cause}; give another class", "pipeline_class_name")
        return is_modular

    def _use_named_class(self, named: type) -> None:
        """Put a class in the index in place of the saved one, and keep only the components that it takes."""
        if not isinstance(self.index["_class_name"], str):  # diffusers would load that code, whatever the class
            raise RequestError(f"{self.base} runs a pipeline of its own; drop it", "pipeline_class_name")
        if not self.is_modular:
            attached = CONTROL_COMPONENTS if self.options.controlnet_path else ()
            taken = pipeline_classes.components_for(named, self.index, self.components, attached)
            self.components = {name: entry for name, entry in self.components.items() if name in taken}
        self.index["_class_name"] = named.__name__

    @cached_property
    def _needs_remote_code(self) -> bool:
        """Whether the model needs Python code that diffusers and transformers do not have."""
        name = self.index["_class_name"]
        stock = {"diffusers", "transformers"}
        libraries = {library for library, _ in self.components.values()} - stock
        stock_pipeline = isinstance(name, str) and hasattr(diffusers, name)
        if self.is_modular and modular.has_own_blocks(self._configs):
            return True
        return not (stock_pipeline and all(hasattr(diffusers.pipelines, library) for library in libraries))

    def _pipeline_class(self) -> Any:
        name = self.index["_class_name"]
        if self._needs_remote_code and not self.options.trust_remote_code:
            raise self._untrusted_code_error()
        if isinstance(name, str) and hasattr(diffusers, name):
            found = getattr(diffusers, name)
        else:
            module, name = ("pipeline", name) if isinstance(name, str) else name
            found = get_class_from_dynamic_module(
                str(self._code_folder), f"{module}.py", class_name=name, trust_remote_code=True
            )
        if self.is_modular:
            return modular.pipeline_class(found, self._code_folder if self._needs_remote_code else self._configs)
        if not (isinstance(found, type) and issubclass(found, diffusers.DiffusionPipeline)):
            raise ModelError(f"{self.name} names {name}, which is not a DiffusionPipeline; give a model that is one")
        return found

    def _untrusted_code_error(self) -> ModelError:
        return ModelError(
            f"{self.name} needs code that diffusers {diffusers.__version__} does not have; "
            "if the model brings its own and you trust its authors, pass --trust-remote-code"
        )

    def _read_scheduler(self) -> tuple[str, dict[str, Any]]:
        folder = self._configs / "scheduler" if (self._configs / "scheduler").is_dir() else self._configs
        file, name = folder / "scheduler_config.json", self.components.get("scheduler", ("", ""))[1]
        if not name:
            if (built_in := getattr(self.pipeline_class, "built_in_scheduler", None)) is None:
                return "", {}
            name, saved = type(built_in).__name__, built_in.config
        elif file.is_file():
            saved = json.loads(file.read_bytes())
        elif self.is_modular:
            source, subfolder, revision = self.index["_source_of_scheduler"]
            saved = getattr(diffusers, name).load_config(source, subfolder=subfolder, revision=revision)
        else:
            parameter = inspect.signature(self.pipeline_class).parameters.get("scheduler")
            if parameter is None or parameter.default is not None:
                raise ModelError(f"{self.base} has no scheduler/scheduler_config.json; copy it from its base model")
            self.makes_own_scheduler, saved = True, {}
        defaulted = saved.get("_use_default_values", ())
        return name, {key: value for key, value in saved.items() if not key.startswith("_") and key not in defaulted}


def settings_of(scheduler_class: type, config: Mapping[str, object]) -> dict[str, Any]:
    """Return every setting of a scheduler that is built from `config`, as JSON values."""
    parameters = inspect.signature(scheduler_class).parameters.values()
    settings = {p.name: config.get(p.name, p.default) for p in parameters if p.default is not p.empty}
    return dict(json.loads(json.dumps(settings, default=str)))


def _local_folder(name: str, revision: str | None) -> Path | None:
    folder = demo.FOLDER if name == demo.NAME else Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        if revision is not None:
            raise RequestError(f"applies to hub ids, and {name} is a folder; drop it", "revision")
        return folder
    if os.path.exists(folder) or not sources.is_hub_id(name, needs_owner=False):
        remedy = f"give a folder with a {INDEX}, a .safetensors or .gguf file, a hub id, or demo"
        raise ModelError(f"the model {name} is not a folder; {remedy}")
    return None


def _guess_base(file: str) -> str:
    """Return the repository whose configs diffusers would use for a single file with these tensors."""
    from diffusers.loaders.single_file_utils import CHECKPOINT_KEY_NAMES, fetch_diffusers_config

    with sources.loading(file, is_local=True):
        tensors = open_file(sources.fetch(file)).tensors
    shapes = {key: torch.empty(tensor.shape, device="meta") for key, tensor in tensors.items()}
    base: str = fetch_diffusers_config(shapes)["pretrained_model_name_or_path"]
    if base == fetch_diffusers_config({})["pretrained_model_name_or_path"] and CHECKPOINT_KEY_NAMES["v1"] not in shapes:
        raise RequestError(f"is needed for the configs of {file}; give the hub id or folder of its model", "base_model")
    warnings.warn(f"base_model: {file} looks like {base}, whose configs are used", ImpastoWarning, 1)
    return base
