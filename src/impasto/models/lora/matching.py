"""Matches the layer names in a LoRA file with the parameters of a loaded pipeline."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import diffusers
import torch

from impasto.models.components import role_of
from impasto.models.lora import original_names
from impasto.models.lora.file import LayerKeys, flattened, group_by_layer

# The prefixes that trainers put before a layer's name. All names in this module are `flattened`.
_PEFT = "base_model_model_"
_DENOISER = re.compile(
    "(?:(?:model_)?diffusion_model|(?:lora_|lycoris_)?(?:prior_)?(?:unet|transformer)|lycoris|(?:pipe_)?dit)_+"
)
_TEXT_ENCODER = re.compile(
    r"(?:(?:lora_(?:prior_)?)?te(?P<number>\d?)|text_encoders_(?:(?P<comfy>\w+?)_)?transformer|(?P<omi>clip_[lg]|t5))_"
)
_ENCODER_NUMBERS = {"clip_l": "1", "clip_g": "2"}
# Wrapper modules that a text encoder has or lacks, depending on its class and on the version of transformers.
_WRAPPERS = re.compile("^(?:(?:text_model|language_model|model)_)+")


@dataclass(frozen=True, eq=False)
class Destination:
    """A parameter of the model that a layer of the LoRA file changes. A fused layer has several."""

    component: str
    path: str  # the module's dotted path within the component
    module: torch.nn.Module
    parameter: str
    rows: torch.Tensor | None = None  # the outputs of the file's layer that it takes, or None for all in order
    renamed: bool = False  # the file does not use diffusers' name for it

    @property
    def weight(self) -> torch.Tensor:
        """The parameter without any LoRA. A quantized layer may compute it from several parameters."""
        stored = self.module._parameters.get(self.parameter)
        return cast(torch.Tensor, self.module.weight) if stored is None else stored

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self.module, torch.nn.Linear) and self.parameter == "weight":
            return self.module.out_features, self.module.in_features  # a packed weight has another shape
        return tuple(self.weight.shape) or (1,)


def _parameter_names(module: torch.nn.Module) -> list[str]:
    names = [name for name, weight in module._parameters.items() if weight is not None]
    if isinstance(module, torch.nn.Linear | torch.nn.Embedding) and "weight" not in names:  # it has codes and scales
        return ["weight", *(name for name in names if name == "bias")]
    return names


class _ParameterIndex:
    """The parameters of one component, by diffusers' names and by the original ones."""

    def __init__(self, name: str, root: torch.nn.Module, by_diffsynth: bool) -> None:
        self._root = root
        self._interleaved = by_diffsynth and type(root).__name__ in original_names.INTERLEAVED_BY_DIFFSYNTH
        self._is_encoder = role_of(name, type(root)) == "text encoder"
        self._dests: dict[str, Destination] = {}
        for path, module in root.named_modules(remove_duplicate=False):
            named = path.removesuffix(".base_layer")  # peft has wrapped it, in a pipeline in memory
            for parameter in _parameter_names(module):
                key = named if parameter == "weight" else f"{named}.{parameter}".lstrip(".")
                self._dests.setdefault(self._key(key), Destination(name, named, module, parameter))
        renames = {flattened(old): new for old, new in original_names.renames_for(root).items()}
        self._renames = [renames[old] for old in sorted(renames, key=len, reverse=True)]
        rows = "|".join(f"({old})" for old in sorted(renames, key=len, reverse=True)) or "(?!)"
        self._pattern = re.compile(f"(?<![^_])(?:{rows})(?![^_])")

    def find(self, name: str) -> list[Destination]:
        """Return the destinations of a layer: several if it is fused, and none if this component lacks it."""
        names = dict.fromkeys([name, re.sub("_(?:weight|scale)$", "", name)])
        for each in names:
            for key in (each, re.sub("to_out$", "to_out_0", each)):  # early diffusers left out the number
                if dest := self._dests.get(self._key(key)):
                    return [dest]
        return next(filter(None, map(self._find_original, names)), [])

    def _find_original(self, name: str) -> list[Destination]:
        names, end = [""], 0
        for match in self._pattern.finditer(name):
            new = self._renames[(match.lastindex or 0) - 1]
            parts = [new] if isinstance(new, str) else new
            names, end = [start + name[end : match.start()] + part for start in names for part in parts], match.end()
        dests: list[Destination] = []
        first = 0
        for start in names:
            if (dest := self._dests.get(self._key(start + name[end:]))) is None:
                return []
            rows = torch.arange(first, first := first + dest.shape[0])
            parent: Any = self._root.get_submodule(dest.path.rpartition(".")[0])
            has_halves = type(parent).__name__ in original_names.SWAPPED_HALVES and len(dest.shape) == 2
            if is_swapped := has_halves and end == len(name):  # an unrenamed ending means diffusers' row order
                rows = rows.roll(len(rows) // 2)
            elif self._interleaved and len(names) > 1:
                by_head = torch.arange(len(names) * len(rows)).view(parent.heads, len(names), -1)
                rows = by_head[:, len(dests)].flatten()
            dests.append(replace(dest, rows=rows if is_swapped or len(names) > 1 else None, renamed=True))
        return dests

    def _key(self, name: str) -> str:
        return _WRAPPERS.sub("", flattened(name)) if self._is_encoder else flattened(name)


class LayerMatcher:
    """Matches the layers of one LoRA file with a pipeline's. A layer that names no denoiser goes to all of them."""

    def __init__(self, modules: Mapping[str, torch.nn.Module], layers: Sequence[LayerKeys], target: str | None) -> None:
        self._modules, self._target = modules, target
        by_diffsynth = any(".lora_A.default." in layer.keys.get("down", "") for layer in layers)
        self._component = functools.cache(lambda name: _ParameterIndex(name, modules[name], by_diffsynth))
        roles = {name: role_of(name, type(module)) for name, module in modules.items()}
        self._denoisers = [name for name, role in roles.items() if role == "denoiser"]
        self._encoders = [name for name, role in roles.items() if role == "text encoder"]
        named = {layer.name.partition(".")[0] for layer in layers} & set(self._denoisers)
        self._names_denoisers = len(named) > 1
        prefixes = {name: name for name in modules} | original_names.COMPONENT_PREFIXES
        self._prefixes = {f"{flattened(prefix)}_": name for prefix, name in prefixes.items() if name in modules}

    def find(self, layer: str) -> dict[str, list[Destination]]:
        """Return the destinations of a layer in each component that has it."""
        for components, name in self._interpretations(flattened(layer).removeprefix(_PEFT)):
            found = {each: dests for each in components if (dests := self._component(each).find(name))}
            if len(found) > 1 and components is self._encoders:
                raise ValueError(f"{layer} could be for {' or '.join(found)}, which lora_target must decide")
            if found:
                return found
        return {}

    def _interpretations(self, name: str) -> Iterator[tuple[list[str], str]]:
        """Yield each way to split a name into components and a layer within them, the likeliest first."""
        for prefix, component in self._prefixes.items():
            is_any_denoiser = component in self._denoisers and _DENOISER.fullmatch(prefix) and not self._names_denoisers
            if name.startswith(prefix) and not is_any_denoiser:
                yield [component], name.removeprefix(prefix)
        if match := _DENOISER.match(name):
            yield self._denoisers, name[match.end() :].removeprefix(_PEFT)
            yield [each for each in original_names.WITHIN_DENOISER if each in self._modules], name[match.end() :]
        if match := _TEXT_ENCODER.match(name):
            number = match["number"] or _ENCODER_NUMBERS.get(match["comfy"] or match["omi"], "1")
            if (component := f"text_encoder_{number}".removesuffix("_1")) in self._modules:
                yield [component], name[match.end() :]
            if component not in self._modules or not match["number"]:  # kohya numbers FLUX's second encoder 3
                yield self._encoders, name[match.end() :]
        if self._target:
            yield [self._target], name
        yield self._denoisers, name
        yield self._encoders, name

    def ask_diffusers(
        self, pipeline: diffusers.DiffusionPipeline, outputs: Sequence[tuple[LayerKeys, int]]
    ) -> dict[str, dict[str, list[Destination]]]:
        """Match layers whose names only the pipeline's own LoRA loader knows. `outputs` has each one's output count.

        The loader converts a probe LoRA of rank 1, whose values are the indices of each layer and of its outputs.
        So it supplies only names and row order, and cannot silently drop a tensor or an alpha.
        """
        probe = {}
        for number, (layer, count) in enumerate(outputs):
            down, up = ("lora_A", "lora_B") if "." in layer.name else ("lora_down", "lora_up")
            probe[layer.keys.get("down", f"{layer.name}.{down}.weight")] = torch.full((1, 1), float(number))
            probe[layer.keys.get("up", f"{layer.name}.{up}.weight")] = torch.arange(float(count))[:, None]
        found: dict[str, dict[str, list[Destination]]] = {}
        try:
            converted = pipeline.lora_state_dict(probe)
            converted = converted[0] if isinstance(converted, tuple) else converted
            for layer in group_by_layer(list(converted)):
                source = outputs[int(converted[layer.keys["down"]])][0]
                rows = converted[layer.keys["up"]].flatten().long()
                for component, (dest,) in self.find(layer.name).items():
                    dests = found.setdefault(source.name, {}).setdefault(component, [])
                    dests.append(replace(dest, rows=rows, renamed=True))
        except Exception:  # the pipeline has no loader, or it failed; the caller reports the unmatched layers
            return {}
        return found
