"""Decides which component each weight file replaces. An all-in-one checkpoint replaces several."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from impasto.errors import ModelError, RequestError, one_line
from impasto.extras import cure_for
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import Role, parts_for, skeleton
from impasto.models.formats.files import SUFFIXES, open_file
from impasto.models.formats.matching import Match, is_unused, match
from impasto.models.formats.stored import StoredWeight, stored_weights
from impasto.models.sources import fetch, hub_file, is_file

FIELDS: dict[str, Role] = {
    "transformer_weights_path": "denoiser",
    "text_encoder_path": "text encoder",
    "vae_path": "VAE",
}
# How the keys of each part of an all-in-one file begin, with the role or the name of the component that it is for.
_SECTIONS = {
    r"model\.diffusion_model\.(video|audio)_embeddings_connector|text_embedding_projection": "connectors",
    r"model\.diffusion_model": "denoiser",
    r"vae|first_stage_model": "VAE",
    r"text_encoders\.\w+|conditioner\.embedders\.\d+|cond_stage_model": "text encoder",
}
# The noise schedule of training, which the scheduler derives from its config.
_SCHEDULE = re.compile(r"betas|\w*alphas_cumprod\w*|posterior_\w+|logvar|(denoiser|model_sampling)\.(log_)?sigmas")
_SCHEDULER_MARKERS: dict[str, dict[str, Any]] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True},
}


@dataclass(frozen=True)
class WeightSource:
    """A weight file that the load options name."""

    option: str
    source: str  # a path, or OWNER/REPOSITORY/FILE on the hub
    component: str | None = None  # if the options say which

    @property
    def is_here(self) -> bool:
        return not (place := hub_file(self.source)) or isinstance(hub.try_to_load_from_cache(*place), str)

    def fetch(self) -> Path:
        return fetch(self.source)


@dataclass
class Replacements:
    """What the weight files put in place of the base model's own."""

    components: dict[str, Match] = field(default_factory=dict)
    sources: dict[str, WeightSource] = field(default_factory=dict)  # by component
    scheduler_settings: dict[str, Any] = field(default_factory=dict)

    @property
    def whole(self) -> list[str]:
        """The components that need none of the base model's weights."""
        return [name for name, found in self.components.items() if not found.missing]


def weight_sources(checkpoint: Checkpoint) -> list[WeightSource]:
    """The files that the options name, checked as far as that needs no download. An all-in-one file comes last."""
    found = []
    for option, role in FIELDS.items():
        given, names = getattr(checkpoint.options, option) or [], list(parts_for(checkpoint, role))
        if given and not names:
            raise RequestError(f"{checkpoint.name} has no {role}; drop it", option)
        named = [re.fullmatch(r"(\w+)=(.+)", text) if not os.path.isfile(text) else None for text in given]
        if len(given) > len(names) or (role == "denoiser" and 0 < len(given) < len(names) and not all(named)):
            cure = f"give a file for each of {', '.join(names)}, or NAME=FILE for some"
            raise RequestError(f"names {len(given)} of them; {cure}", option)
        for place, (text, pair) in enumerate(zip(given, named, strict=True)):
            if pair and pair[1] not in names:
                raise RequestError(f"{checkpoint.name} has no {role} {pair[1]}; it has {', '.join(names)}", option)
            by_place = names[place] if role == "denoiser" or len(names) == 1 else None
            found.append(WeightSource(option, pair[2], pair[1]) if pair else WeightSource(option, text, by_place))
    found.sort(key=lambda each: each.component is None)
    found += [WeightSource("model_path", checkpoint.name)] if checkpoint.is_file else []
    for each in found:
        if not each.source.endswith(SUFFIXES):
            raise RequestError(f"{each.source} is not a .safetensors or .gguf file; give one", each.option)
        if not is_file(each.source):
            raise RequestError(
                f"{each.source} is not a file; give one, or OWNER/REPOSITORY/FILE on the hub", each.option
            )
        if each.source.endswith(".gguf") and (install := cure_for("quant", "gguf")):
            raise RequestError(f"needs gguf; {install}", each.option)
    return found


def find_replacements(checkpoint: Checkpoint) -> Replacements:
    """Download the files if need be, and read their headers. It raises ModelError for a tensor that has no place."""
    found = Replacements()
    later = []  # a file that was given for a component wins over a part of an all-in-one file
    for source in weight_sources(checkpoint):
        try:
            file = open_file(source.fetch())
            sections = _sections(checkpoint, source, stored_weights(file), found.scheduler_settings)
        except Exception as error:
            raise ModelError(f"cannot read {source.source} ({one_line(error, 300)}); give another file") from error
        for target, weights in sections:
            if target == FIELDS.get(source.option):
                _assign(checkpoint, found, source, target, weights, file.metadata, is_default=False)
            else:
                later.append((source, target, weights, file.metadata))
    for section in later:
        _assign(checkpoint, found, *section, is_default=True)
    return found


def _sections(
    checkpoint: Checkpoint, source: WeightSource, weights: dict[str, StoredWeight], settings: dict[str, Any]
) -> list[tuple[str, dict[str, StoredWeight]]]:
    """The file's weights in groups, each with a role or a component's name. The scheduler's go into `settings`."""
    for marker in weights.keys() & _SCHEDULER_MARKERS:
        settings |= _SCHEDULER_MARKERS[marker]
    weights = {key: w for key, w in weights.items() if key not in _SCHEDULER_MARKERS and not _SCHEDULE.fullmatch(key)}
    patterns = _SECTIONS | {re.escape(name): name for name in checkpoint.components if name not in _SECTIONS}
    groups: dict[tuple[str, str], dict[str, StoredWeight]] = defaultdict(dict)
    for key, weight in weights.items():
        starts = (
            (target, start) for pattern, target in patterns.items() if (start := re.match(rf"({pattern})\.", key))
        )
        target, start = next(starts, ("", None))
        if start or not is_unused(key):
            groups[target, start[0] if start and target == "text encoder" else ""][key] = weight
    stray = groups.pop(("", ""), {})
    if not groups or (len(groups) == 1 and (source.option in FIELDS or len(stray) > len(weights) / 2)):
        return [(FIELDS.get(source.option, "denoiser"), weights)]
    if stray:
        raise ValueError(f"{next(iter(stray))} belongs to no component of {checkpoint.base}")
    # CLIP-L is a pipeline's first text encoder.
    order = sorted(groups, key=lambda group: ("clip_l" not in group[1], group))
    return [(group[0], groups[group]) for group in order]


def _assign(
    checkpoint: Checkpoint,
    found: Replacements,
    source: WeightSource,
    target: str,
    weights: Mapping[str, StoredWeight],
    metadata: Mapping[str, str],
    is_default: bool,
) -> None:
    """Give the weights to the first free component that they fit. As a default, they yield to another file's."""
    names = [source.component] if source.component and not is_default else list(_candidates(checkpoint, target))
    free = [name for name in names if name not in found.components]
    if not names:
        raise ModelError(f"{source.source} holds a {target}, and {checkpoint.base} has none; give another base model")
    if target == "denoiser" and len(free) > 1:
        cure = f"give {checkpoint.base} as --model-path, and --transformer-weights-path NAME={source.source}"
        raise ModelError(f"{source.source} may be any of {', '.join(free)}; {cure}")
    tried = {}
    for name in [*free, *(name for name in names if name not in free)]:
        if (shape := skeleton(checkpoint, name)) is None:
            raise ModelError(f"the {name} of {checkpoint.base} cannot be built from its config, so it takes no file")
        tried[name] = result = match(shape, weights, metadata)
        # A denoiser's file may hold some layers of a helper, such as LTX-2's connectors. The rest is the base model's.
        if result.faults or (result.missing and target != "connectors"):
            continue
        if name in free:
            found.components[name], found.sources[name] = result, source
        elif not is_default or found.sources[name] == source:
            raise ModelError(f"{found.sources[name].source} and {source.source} are both the {name}; drop one")
        return
    name = max(tried, key=lambda name: len(tried[name].recipes))
    cure = f"give a file of weights for the {checkpoint.components[name][1]} of {checkpoint.base}"
    raise ModelError(f"cannot load {source.source} as the {name} ({'; '.join(tried[name].problems)}); {cure}")


def _candidates(checkpoint: Checkpoint, target: str) -> Iterator[str]:
    if target in checkpoint.components:
        yield target
    yield from (name for role in FIELDS.values() if role == target for name in parts_for(checkpoint, role))
