"""The sources of `ip_adapter_path`, and their image encoder."""

import inspect
import posixpath
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_flatten_with_path

from impasto.errors import RequestError, one_line
from impasto.models import sources
from impasto.models.controls import files

FIELD, ENCODER_FIELD = "ip_adapter_path", "ip_adapter_image_encoder_path"
# Where an adapter's encoder is looked for. h94/IP-Adapter keeps some among the other model's adapters.
_ENCODER_FOLDERS = ("image_encoder", "../models/image_encoder", "../sdxl_models/image_encoder", "../image_encoder")
# The first layer of each kind of image projection, and the setting of the encoder that gives its input's width.
_FIRST_LAYERS = {"proj.weight": "projection_dim", "proj_in.weight": "hidden_size", "proj.0.weight": "hidden_size"}


class IPAdapter:
    """One IP-Adapter's file. Creating one downloads it."""

    def __init__(self, source: str) -> None:
        with files.reading(source):
            self.source = files.only_file(source, FIELD, ignored=["image_encoder"])
            self.file = sources.fetch(self.source)
            leaves = tree_flatten_with_path(files.read_weights(self.file))[0]
            shapes = {".".join(str(getattr(part, "key", part)) for part in path): t.shape for path, t in leaves}
        if any("lora" in key or "perceiver_resampler" in key for key in shapes):
            raise RequestError(f"{source} is a FaceID adapter, which needs a face recognizer; give another", FIELD)
        self.values = sum(shape.numel() for shape in shapes.values())
        first_layers = [
            (name, shape) for key, shape in shapes.items() if (name := key.partition(".")[2]) in _FIRST_LAYERS
        ]
        if not first_layers:
            raise RequestError(f"{source} has no image projection, so it is no IP-Adapter; give one", FIELD)
        name, shape = first_layers[0]
        self._setting, self._width = _FIRST_LAYERS[name], shape[-1]

    def misfit(self, encoder_config: Any) -> str | None:
        """Say why this adapter cannot read an image encoder's output, if it cannot."""
        found = getattr(encoder_config, self._setting, None)
        return None if found == self._width else f"{self.source} needs a {self._setting} of {self._width}, not {found}"


class ImageEncoder:
    """A CLIP or SigLIP vision model in a folder. Creating one downloads only its config."""

    def __init__(self, source: str) -> None:
        self.source = source
        with files.reading(source):
            self._is_siglip = "siglip" in files.read_config(source).get("model_type", "")
            name = "SiglipVisionModel" if self._is_siglip else "CLIPVisionModelWithProjection"
            self._class = getattr(transformers, name)
            self.config = self._class.config_class.from_pretrained(files.fetch(source, "config.json").parent)

    @classmethod
    def beside(cls, adapter: IPAdapter) -> "ImageEncoder":
        """Find the encoder that an adapter was made for, in the folders near its file."""
        for relative in _ENCODER_FOLDERS:
            folder = posixpath.normpath(posixpath.join(posixpath.dirname(adapter.source), relative))
            # It is on the same disk, or in the same repository.
            same_repository = folder.split("/")[:2] == adapter.source.split("/")[:2]
            is_near = files.is_local(folder) if files.is_local(adapter.source) else same_repository
            with files.reading(adapter.source):
                is_model = is_near and "config.json" in files.names_in(folder)
            if is_model and not adapter.misfit((encoder := cls(folder)).config):
                return encoder
        cause = f"is needed, as {adapter.source} has no image encoder beside it that fits it"
        raise RequestError(f"{cause}; give the folder or hub id that its makers name", ENCODER_FIELD)

    def skeleton(self) -> torch.nn.Module:
        with torch.device("meta"):
            module: torch.nn.Module = self._class(self.config)
        return module

    def weight_files(self) -> list[Path]:
        with files.reading(self.source):
            return files.fetch_weights(self.source)[0]

    def load(self, dtype: torch.dtype) -> Any:
        with files.reading(self.source):
            weights, variant = files.fetch_weights(self.source)
            module, report = self._class.from_pretrained(
                weights[0].parent, dtype=dtype, variant=variant, output_loading_info=True
            )
        if missing := report["missing_keys"]:  # the text half of a whole CLIP model is left out on purpose
            raise RequestError(f"{self.source} lacks {min(missing)}; give a CLIP or SigLIP model", ENCODER_FIELD)
        return module

    def processor(self) -> object:
        """Return what prepares an image for the encoder, as diffusers' loaders make it."""
        if not self._is_siglip:
            return transformers.CLIPImageProcessor(size=self.config.image_size, crop_size=self.config.image_size)
        with files.reading(self.source):
            folder = files.fetch(self.source, "preprocessor_config.json").parent
            return transformers.SiglipImageProcessor.from_pretrained(folder)


def load_into(denoiser: torch.nn.Module, name: str, pipeline_class: Any, adapters: Sequence[IPAdapter]) -> None:
    """Add the adapters' layers to a denoiser with the pipeline's own loader. The denoiser may be a skeleton."""
    takes_several = inspect.signature(pipeline_class.load_ip_adapter).parameters["weight_name"].annotation is not str
    if len(adapters) > 1 and not takes_several:
        raise RequestError(f"{pipeline_class.__name__} takes one IP-Adapter; give one", FIELD)
    folders, names = [str(each.file.parent) for each in adapters], [each.file.name for each in adapters]
    before, described = _count_values(denoiser), " and ".join(each.source for each in adapters)
    remedy = "give an IP-Adapter that was made for this model"
    try:
        with files.without_log("diffusers.models.modeling_utils", "kept in float32: []"):
            pipeline_class.load_ip_adapter(
                SimpleNamespace(**{name: denoiser}),  # a pipeline with no image encoder, so that it loads none
                folders if takes_several else folders[0],
                weight_name=names if takes_several else names[0],
                subfolder="",
            )
    except (KeyError, IndexError, ValueError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error, 200)
        raise RequestError(f"{described} does not fit ({problem}); {remedy}", FIELD) from error
    if (added := _count_values(denoiser) - before) != (stored := sum(each.values for each in adapters)):
        raise RequestError(f"{described} has {stored:,} values, and this model takes {added:,}; {remedy}", FIELD)


def _count_values(denoiser: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in denoiser.parameters())
