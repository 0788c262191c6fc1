"""Decides which component each weight file replaces. An all-in-one checkpoint replaces several."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub as hub

from impasto.errors import ImpastoWarning, ModelError, RequestError, one_line
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import Role, class_of, parts_for, role_of, skeleton
from impasto.models.denoiser_names import denoiser_of
from impasto.models.formats.converters import Component
from impasto.models.formats.files import SUFFIXES, open_file, split_component
from impasto.models.formats.matching import Match, is_unused, match
from impasto.models.formats.pruned import prune_like
from impasto.models.formats.stored import StoredWeight, stored_weights
from impasto.models.sources import fetch, hub_file, is_file
from impasto.utils.extras import install_hint

FIELDS: dict[str, Role] = {
    "transformer_weights_path": "denoiser",
    "text_encoder_path": "text encoder",
    "vae_path": "VAE",
}
# The key prefix of each section of an all-in-one file, and the role or name of the component that it is for.
_SECTIONS = {
    r"model\.diffusion_model\.(video|audio)_embeddings_connector|text_embedding_projection": "connectors",
    r"model\.diffusion_model": "denoiser",
    r"vae|first_stage_model": "VAE",
    r"text_encoders\.\w+|conditioner\.embedders\.\d+|cond_stage_model": "text encoder",
}
# Tensors of the training noise schedule. They are ignored, because the scheduler derives them from its config.
_SCHEDULE = re.compile(r"betas|\w*alphas_cumprod\w*|posterior_\w+|logvar|(denoiser|model_sampling)\.(log_)?sigmas")
_SCHEDULER_MARKERS: dict[str, dict[str, object]] = {  # empty tensors that stand for scheduler settings
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True},
}

_Section = tuple[str, dict[str, StoredWeight]]  # a role or a component's name, and its weights


@dataclass(frozen=True)
class WeightSource:
    """A weight file that the load options name."""

    option: str  # the name of the load option
    source: str  # a path, or OWNER/REPOSITORY/FILE on the hub
    component: str | None = None  # None if the file's tensors must decide

    @property
    def is_local(self) -> bool:
        return not (place := hub_file(self.source)) or isinstance(hub.try_to_load_from_cache(*place), str)

    def fetch(self) -> Path:
        return fetch(self.source)


@dataclass
class Replacements:
    """The components and scheduler settings that weight files put in place of the base model's."""

    components: dict[str, Match] = field(default_factory=dict)
    sources: dict[str, WeightSource] = field(default_factory=dict)  # by component
    scheduler_settings: dict[str, object] = field(default_factory=dict)

    @property
    def whole(self) -> list[str]:
        """The components that need none of the base model's weights."""
        return [name for name, found in self.components.items() if not found.missing]


def weight_sources(checkpoint: Checkpoint) -> list[WeightSource]:
    """Return the files that the options name, validated without downloading. An all-in-one file comes last."""
    found: list[WeightSource] = []
    for option, role in FIELDS.items():
        given, names = getattr(checkpoint.options, option) or [], list(parts_for(checkpoint, role))
        if given and not names:
            raise RequestError(f"{checkpoint.name} has no {role}; drop it", option)
        pairs = [split_component(text) for text in given]
        targets, files = [name for name, _ in pairs], [file for _, file in pairs]
        if unknown := [target for target in targets if target and target not in names]:
            raise RequestError(f"{checkpoint.name} has no {role} {unknown[0]}; it has {', '.join(names)}", option)
        if role == "denoiser" or len(names) == 1:
            targets = _infer_targets(files, targets, names)
        if len(given) > len(names) or (role == "denoiser" and None in targets):
            remedy = f"give a file for each of {', '.join(names)}, or NAME=FILE for some"
            raise RequestError(f"names {len(given)} of them; {remedy}", option)
        found += [WeightSource(option, file, target) for file, target in zip(files, targets, strict=True)]
    found.sort(key=lambda each: each.component is None)
    found += [WeightSource("model_path", checkpoint.name)] if checkpoint.is_file else []
    for each in found:
        if not each.source.endswith(SUFFIXES):
            raise RequestError(f"{each.source} is not a .safetensors or .gguf file; give one", each.option)
        if not is_file(each.source):
            remedy = "give one, or OWNER/REPOSITORY/FILE on the hub"
            raise RequestError(f"{each.source} is not a file; {remedy}", each.option)
        if each.source.endswith(".gguf") and (install := install_hint("quant", "gguf")):
            raise RequestError(f"needs gguf; {install}", each.option)
    return found


def _infer_targets(files: list[str], targets: list[str | None], names: list[str]) -> list[str | None]:
    """Infer the component of each file without NAME= from its file name, or by order if each component has a file."""
    named = [target or denoiser_of(file, files, names) or None for file, target in zip(files, targets, strict=True)]
    if all(named.count(name) <= 1 for name in names):
        targets = named
    free = (name for name in names if name not in targets and len(files) == len(names))
    return [target or next(free, None) for target in targets]


def local_matches(checkpoint: Checkpoint) -> dict[str, Match] | None:
    """Return the match for each replaced component, or None if that would need a download."""
    is_local = all(source.is_local for source in weight_sources(checkpoint))
    return checkpoint.replacements.components if is_local else None


def skeleton_for(checkpoint: Checkpoint, name: str, weights: Mapping[str, StoredWeight]) -> "Component | None":
    """Build a component on the meta device, with the layers that these weights need."""
    prune_like(model := skeleton(checkpoint, name), weights)
    return model


def find_replacements(checkpoint: Checkpoint) -> Replacements:
    """Download the files if needed, and match their headers. Raise ModelError for a tensor that fits nowhere."""
    found = Replacements()
    later = []  # assigned last, so that a component's own file overrides a section of an all-in-one file
    for source in weight_sources(checkpoint):
        path, settings = source.fetch(), dict[str, object]()
        try:
            file = open_file(path)
            sections = _sections(checkpoint, source, stored_weights(file), settings)
        except Exception as error:
            raise ModelError(f"cannot read {source.source} ({one_line(error, 300)}); give another file") from error
        if FIELDS.get(source.option, "denoiser") == "denoiser":
            found.scheduler_settings |= settings
        for target, weights in _wanted(checkpoint, source, sections):
            if target == FIELDS.get(source.option):
                _assign(checkpoint, found, source, target, weights, file.metadata, is_default=False)
            else:
                later.append((source, target, weights, file.metadata))
    for section in later:
        _assign(checkpoint, found, *section, is_default=True)
    return found


def _sections(
    checkpoint: Checkpoint, source: WeightSource, weights: dict[str, StoredWeight], settings: dict[str, object]
) -> list[_Section]:
    """Split a file's weights into sections by key prefix, and add its scheduler settings to `settings`."""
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


def _wanted(checkpoint: Checkpoint, source: WeightSource, sections: list[_Section]) -> list[_Section]:
    """Keep the sections that the source's option is for: those of its role, and that role's helper components."""

    def is_wanted(target: str) -> bool:
        role = role_of(target, class_of(checkpoint, target)) if target in checkpoint.components else None
        if role or target in FIELDS.values():
            return (role or target) == FIELDS[source.option]
        return (target == "vocoder") == (source.option == "vae_path")

    if source.option not in FIELDS:
        return sections
    wanted = [section for section in sections if is_wanted(section[0])]
    if others := " and the ".join(dict.fromkeys(target for target, _ in sections if not is_wanted(target))):
        cause = f"{source.source} holds the {others}"
        if not wanted:
            raise RequestError(f"{cause}, and no {FIELDS[source.option]}; give another file", source.option)
        remedy = "give it as model_path to use all of it"
        warnings.warn(f"{source.option}: {cause} too, which this option does not take; {remedy}", ImpastoWarning, 1)
    return wanted


def _assign(
    checkpoint: Checkpoint,
    found: Replacements,
    source: WeightSource,
    target: str,
    weights: Mapping[str, StoredWeight],
    metadata: Mapping[str, str],
    is_default: bool,
) -> None:
    """Assign weights to the first free component that they fit. With `is_default`, another file's take precedence."""
    candidates = [target] if target in checkpoint.components else []
    candidates += [name for role in FIELDS.values() if role == target for name in parts_for(checkpoint, role)]
    names = [source.component] if source.component and not is_default else candidates
    free = [name for name in names if name not in found.components]
    if not names:
        raise ModelError(f"{source.source} holds a {target}, and {checkpoint.base} has none; give another base model")
    if target == "denoiser" and len(free) > 1:
        if not (named := denoiser_of(source.source, (), names)):
            remedy = f"give {checkpoint.base} as --model-path, and --transformer-weights-path NAME={source.source}"
            raise ModelError(f"{source.source} may be any of {', '.join(free)}; {remedy}")
        names = free = [named]
    tried = {}
    for name in [*free, *(name for name in names if name not in free)]:
        if (model := skeleton_for(checkpoint, name, weights)) is None:
            raise ModelError(f"the {name} of {checkpoint.base} cannot be built from its config, so it takes no file")
        tried[name] = result = match(model, weights, metadata)
        # A denoiser's file may hold only some layers of LTX-2's connectors. The base model supplies the rest.
        if result.faults or (result.missing and target != "connectors"):
            continue
        if name in free:
            found.components[name], found.sources[name] = result, source
        elif not is_default or found.sources[name] == source:
            raise ModelError(f"{found.sources[name].source} and {source.source} are both the {name}; drop one")
        return
    name = max(tried, key=lambda name: len(tried[name].recipes))
    remedy = f"give a file of weights for the {checkpoint.components[name][1]} of {checkpoint.base}"
    raise ModelError(f"cannot load {source.source} as the {name} ({'; '.join(tried[name].problems)}); {remedy}")
