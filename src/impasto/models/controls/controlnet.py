"""`ControlNet`, one source of `controlnet_path`: its class and structure, and loading its weights."""

import posixpath
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import torch

from impasto.errors import RequestError
from impasto.models import sources
from impasto.models.controls import files
from impasto.models.controls.pipelines import holds_several, net_classes, pipeline_taking
from impasto.models.loader_patches import empty_parameters

FIELD = "controlnet_path"
# A ControlNet reads the denoiser's inputs and adds to its hidden states, so both need the same values of these.
_SHARED_SETTINGS = (
    *("cross_attention_dim", "joint_attention_dim", "pooled_projection_dim", "addition_embed_type"),
    *("block_out_channels", "layers_per_block", "inner_dim", "hidden_size", "dim", "patch_size"),
)


class ControlNet:
    """A ControlNet or T2I-Adapter that fits a model. Creating one downloads a folder's config, or a single file."""

    def __init__(self, source: str, pipelines: Sequence[type], denoiser: Any) -> None:
        """`pipelines` could run the model with a ControlNet. `denoiser` is its skeleton, if that can be built."""
        files.require(source, FIELD)
        self.source = source
        self._is_file = files.is_file(source)
        with files.reading(self.source):
            self.model_class, self.config = self._identify(pipelines, denoiser)
            if pipeline_taking(self.model_class, pipelines) is None:
                cause = f"{source} is a {self.model_class.__name__}, which {pipelines[0].__name__} cannot use"
                raise RequestError(f"{cause}; give a ControlNet that was made for this model", FIELD)
            self.skeleton = _on_meta(self.model_class, self.config)
            if self._is_file and (problem := _mismatch(self._converted(self.model_class, self.config), self.skeleton)):
                raise self._misfit(problem)
        if denoiser is not None:
            self._check_widths(denoiser)

    @cached_property
    def weight_files(self) -> list[Path]:
        with files.reading(self.source):
            return [sources.fetch(self.source)] if self._is_file else files.fetch_weights(self.source)[0]

    def load(self, dtype: torch.dtype) -> Any:
        with files.reading(self.source):
            if self._is_file:
                with empty_parameters():
                    net = self.model_class.from_config(self.config)
                net.load_state_dict(self._converted(self.model_class, self.config), assign=True)
                return torch.nn.Module.to(net, dtype).eval()  # diffusers' own `to` warns of every cast
            weights, variant = files.fetch_weights(self.source)
            net, report = self.model_class.from_pretrained(
                weights[0].parent, dtype=dtype, variant=variant, output_loading_info=True
            )
        for kind, verb in (("missing_keys", "lacks"), ("unexpected_keys", "has the unknown tensor")):
            if report[kind]:
                raise self._misfit(f"it {verb} {min(report[kind])}")
        return net

    def _identify(self, pipelines: Sequence[type], denoiser: Any) -> tuple[Any, dict[str, Any]]:
        folder = (posixpath.dirname(self.source) or ".") if self._is_file else self.source
        # A second net in a folder has its config under the same suffix, as in config_promax.json.
        suffixed = [f"config_{Path(self.source).stem.rpartition('_')[2]}.json"] if self._is_file else []
        names = files.names_in(folder)
        if name := next((name for name in [*suffixed, "config.json"] if name in names), None):
            config = files.read_config(folder, name)
            if found := _class_in(config, pipelines):
                return found, config
        if not self._is_file:
            remedy = f"if it holds a single file, give that, as {posixpath.join(self.source, 'FILE')}"
            raise RequestError(f"{self.source} has no config.json that names a class of diffusers; {remedy}", FIELD)
        return self._identify_file(pipelines, denoiser)

    def _identify_file(self, pipelines: Sequence[type], denoiser: Any) -> tuple[Any, dict[str, Any]]:
        """Find the class and the config of a file that has no config beside it."""
        from diffusers.loaders.single_file_utils import fetch_diffusers_config

        classes = [net for each in pipelines for net in net_classes(each)]
        if (found := next((net for net in classes if _converter(net)), None)) is None:
            cause = f"diffusers reads no single files as ControlNets for {pipelines[0].__name__}"
            raise RequestError(f"{cause}; put its config.json beside {self.source}", FIELD)
        problem = "its tensors are not a ControlNet's"
        if hasattr(found, "from_unet") and denoiser is not None:  # most are copies of their UNet's first half
            with torch.device("meta"):
                config = dict(found.from_unet(denoiser, load_weights_from_unet=False).config)
            config["in_channels"] = denoiser.config.out_channels  # an inpainting UNet also takes a mask
            try:
                problem = _mismatch(self._converted(found, config), _on_meta(found, config))
            except KeyError as error:
                problem = f"it lacks {error.args[0]}"
            if not problem:
                return found, config
        repository = fetch_diffusers_config(self._tensors)["pretrained_model_name_or_path"]
        if "controlnet" not in repository.lower():  # diffusers knows no other structure that it could have
            raise self._misfit(problem)
        return found, files.read_config(repository)

    @property
    def _tensors(self) -> dict[str, torch.Tensor]:
        return dict(files.read_weights(self.weight_files[0]))

    def _converted(self, model_class: type, config: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Return a single file's tensors under diffusers' names."""
        tensors = self._tensors
        if (convert := _converter(model_class)) is None:
            return tensors
        converted = dict(convert(checkpoint=dict(tensors), config=config))
        if converted.keys() <= tensors.keys():  # it has renamed nothing, and left out only what the config turns off
            return converted
        used = set(map(id, converted.values()))
        return converted | {_added_name(key): value for key, value in tensors.items() if id(value) not in used}

    def _check_widths(self, denoiser: Any) -> None:
        ours, theirs = _settings(self.skeleton), _settings(denoiser)
        if "channels" in ours and "block_out_channels" in theirs:  # a T2I-Adapter's, which may repeat the last
            ours["block_out_channels"] = [*ours["channels"], ours["channels"][-1]][: len(theirs["block_out_channels"])]
        for key in _SHARED_SETTINGS:
            if None not in (ours.get(key), theirs.get(key)) and ours[key] != theirs[key]:
                raise self._misfit(f"its {key} is {ours[key]}, and the model's is {theirs[key]}")

    def _misfit(self, problem: str) -> RequestError:
        remedy = "give a ControlNet that was made for this model"
        return RequestError(f"{self.source} does not fit: {problem}; {remedy}", FIELD)


def joined(nets: list[Any], pipelines: Sequence[type]) -> Any:
    """Return the one module that a pipeline takes for these ControlNets."""
    if len(nets) == 1:
        return nets[0]
    names = sorted({type(net).__name__ for net in nets})
    if len(names) > 1:
        raise RequestError(f"mixes a {' and a '.join(names)}, which no pipeline takes together; give one kind", FIELD)
    controlled = pipeline_taking(type(nets[0]), pipelines)
    assert controlled is not None
    if (holder := next((each for each in net_classes(controlled) if holds_several(each.__name__)), None)) is None:
        raise RequestError(f"{controlled.__name__} takes one ControlNet; give one", FIELD)
    return holder(nets)


def _class_in(config: dict[str, Any], pipelines: Sequence[type]) -> Any:
    """Return the class that a config describes. Some were saved before diffusers had their class, or its name."""
    name = "ControlNetUnionModel" if "num_control_type" in config else str(config.get("_class_name"))
    if isinstance(found := getattr(diffusers, name, None), type):
        return found
    return net_classes(pipelines[0])[0] if "controlnet" in name.lower() else None


def _on_meta(model_class: Any, config: dict[str, Any]) -> Any:
    with empty_parameters():
        return model_class.from_config(config)


def _converter(model_class: type) -> Any:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    return SINGLE_FILE_LOADABLE_CLASSES.get(model_class.__name__, {}).get("checkpoint_mapping_fn")


def _added_name(key: str) -> str:
    """Rename SDXL's size embedding in an original file, which diffusers' converter leaves out."""
    found = re.fullmatch(r"(?:control_model\.)?label_emb\.0\.([02])\.(weight|bias)", key)
    return f"add_embedding.linear_{int(found[1]) // 2 + 1}.{found[2]}" if found else key


def _mismatch(tensors: dict[str, torch.Tensor], net: torch.nn.Module) -> str:
    """Describe the first difference between a file's tensors and a net's, if there is one."""
    expected = net.state_dict()
    for key, weight in expected.items():
        if tensors.get(key) is None:
            return f"it lacks {key}"
        if tensors[key].shape != weight.shape:
            return f"its {key} has the shape {list(tensors[key].shape)}, not {list(weight.shape)}"
    return next((f"it has the unknown tensor {key}" for key in tensors if key not in expected), "")


def _settings(module: Any) -> dict[str, Any]:
    settings = dict(module.config) | {"inner_dim": getattr(module, "inner_dim", None)}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in settings.items()}
