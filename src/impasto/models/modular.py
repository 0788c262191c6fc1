"""Adapting a ModularPipeline to an ordinary pipeline's interface: a signature, an output, and loading that raises."""

import dataclasses
import inspect
import json
from pathlib import Path
from typing import Any

import diffusers
import torch

from impasto.models.sampling.signature import AUDIO_FIELDS, IMAGE_FIELDS, VIDEO_FIELDS
from impasto.utils.tensors import Kwargs

INDEX = "modular_model_index.json"
BLOCKS_CONFIG = "modular_config.json"

_GUIDERS = {"guidance_scale": "guider", "guidance_scale_2": "guider_2"}
_OUTPUTS = (*IMAGE_FIELDS, *VIDEO_FIELDS, *AUDIO_FIELDS, "sampling_rate")


def read_index(folder: Path) -> dict[str, Any]:
    """Read the modular index, with each component as [library, class], as in an ordinary index."""
    index: dict[str, Any] = json.loads((folder / INDEX).read_bytes())
    for name, entry in list(index.items()):
        if isinstance(entry, list) and len(entry) == 3:
            source = entry[2].get("pretrained_model_name_or_path") or entry[2].get("repo")
            index[name] = entry[2].get("type_hint") or entry[:2] if source else None
            index[f"_source_of_{name}"] = [source, entry[2].get("subfolder"), entry[2].get("revision")]
    return index


def has_own_blocks(folder: Path) -> bool:
    return (folder / BLOCKS_CONFIG).is_file() and "auto_map" in json.loads((folder / BLOCKS_CONFIG).read_bytes())


def pipeline_class(stock: type[diffusers.ModularPipeline], folder: Path) -> type[diffusers.ModularPipeline]:
    """Subclass `stock` for this checkpoint. This imports the model's own blocks, so check trust_remote_code first."""
    own = has_own_blocks(folder)
    blocks = diffusers.ModularPipelineBlocks.from_pretrained(str(folder), trust_remote_code=True) if own else None
    return adapted_class(stock, stock(blocks=blocks, pretrained_model_name_or_path=str(folder)))


def adapted_class(stock: type[diffusers.ModularPipeline], empty: Any) -> type[diffusers.ModularPipeline]:
    """Subclass `stock` for the blocks and guiders of the pipeline `empty`, which need not have its weights."""
    inputs = {item.name: item for item in empty.blocks.inputs if item.name}
    # Many inputs are marked as required although an earlier block makes them.
    defaults = {name: item.default for name, item in inputs.items()}
    required = [name for name in ("prompt", "image") if name in inputs and inputs[name].required]
    defaults |= dict.fromkeys(required, inspect.Parameter.empty)
    guiders = {key: name for key, name in _GUIDERS.items() if key not in inputs and getattr(empty, name, None)}
    defaults |= {key: getattr(empty, name).config.get("guidance_scale") for key, name in guiders.items()}
    output = dataclasses.make_dataclass("Output", [item.name for item in empty.blocks.outputs if item.name in _OUTPUTS])

    def call(self: diffusers.ModularPipeline, **arguments: object) -> object:
        for key in guiders.keys() & arguments.keys():  # `self` is this run's own pipeline proxy
            setattr(self, guiders[key], getattr(self, guiders[key]).new(guidance_scale=arguments.pop(key)))
        return output(**stock.__call__(self, output=[item.name for item in dataclasses.fields(output)], **arguments))

    def from_pretrained(cls: type, /, path: str, **options: Any) -> diffusers.ModularPipeline:
        pipeline = cls(blocks=empty.blocks, pretrained_model_name_or_path=path)
        _load_components(pipeline, path, **options)
        without_progress_bars(pipeline._blocks)
        return pipeline

    parameter = inspect.Parameter
    hints = {name: item.type_hint for name, item in inputs.items() if item.type_hint}
    keywords = [
        parameter(name, parameter.KEYWORD_ONLY, default=default, annotation=hints.get(name, parameter.empty))
        for name, default in defaults.items()
    ]
    signature = inspect.Signature([parameter("self", parameter.POSITIONAL_ONLY), *keywords], return_annotation=output)
    vars(call)["__signature__"] = signature
    members: dict[str, object] = {"__call__": call, "from_pretrained": classmethod(from_pretrained)}
    members["block_types"] = list(dict.fromkeys(map(type, _walk(empty.blocks))))
    sides = {side: getattr(empty, f"default_{side}", None) for side in ("width", "height")}
    members["default_size"] = sides if all(sides.values()) else None
    members["built_in_scheduler"] = getattr(empty, "scheduler", None)  # blocks may make one that the index lacks
    return type(stock.__name__, (stock,), members)


def without_progress_bars(blocks: diffusers.ModularPipelineBlocks) -> diffusers.ModularPipelineBlocks:
    for block in _walk(blocks):
        block._progress_bar_config = {"disable": True}
    return blocks


def _walk(block: diffusers.ModularPipelineBlocks) -> list[diffusers.ModularPipelineBlocks]:
    return [block, *(found for inner in getattr(block, "sub_blocks", {}).values() for found in _walk(inner))]


def _load_components(
    pipeline: diffusers.ModularPipeline,
    path: str,
    dtype: dict[str, torch.dtype],
    variant: str | None,
    trust_remote_code: bool,
    **ready: object,
) -> None:
    """Load the components as diffusers' `load_components` does, but raise where that only logs a failure."""
    for name in pipeline.pretrained_component_names:
        spec = pipeline.get_component_spec(name)
        if name in ready or not spec.pretrained_model_name_or_path:
            continue
        # Trust in one repository's code does not extend to the other repositories that it names.
        options: Kwargs = {"trust_remote_code": trust_remote_code and spec.pretrained_model_name_or_path == path}
        if spec.type_hint is None or issubclass(spec.type_hint, torch.nn.Module):
            options |= {"dtype": dtype.get(name, dtype["default"])} | ({"variant": variant} if variant else {})
        ready[name] = spec.load(**options)
    pipeline.register_components(**ready)
