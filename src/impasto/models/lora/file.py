"""Parses a LoRA file's header, without a model: which tensors belong to which layer, and the alpha that scales them."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors

from impasto.errors import some_of

PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"

_ADAPTER = r"(?:\.(?!weight$|bias$)[\w-]+)?"  # PEFT's name for an adapter, such as `default`, which DiffSynth keeps
_LOKR = ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2")
_LOHA = ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2")

# The role of a tensor in its layer, and the key suffixes that trainers use for that role.
_ENDINGS = {
    "down": rf"\.lora_A{_ADAPTER}(?:\.weight)?|(?:\.lora_|[._]lora\.|\.lora_linear_layer\.|\.)down\.weight",
    "up": rf"\.lora_B{_ADAPTER}(?:\.weight)?|(?:\.lora_|[._]lora\.|\.lora_linear_layer\.|\.)up\.weight",
    "mid": r"\.lora_mid\.weight",
    "up_bias": rf"\.lora_B{_ADAPTER}\.bias|\.lora_up\.bias",
    "embedding_down": rf"\.lora_embedding_A{_ADAPTER}",
    "embedding_up": rf"\.lora_embedding_B{_ADAPTER}",
    "alpha": r"\.alpha|\.lora_alpha",
    "magnitude": r"\.dora_scale|\.magnitude",
    "peft_magnitude": rf"\.lora_magnitude_vector{_ADAPTER}(?:\.weight)?",
    "diff": r"\.diff|\.w_norm",
    "bias_diff": r"\.diff_b|\.b_norm",
    **{role: rf"\.{role}{_ADAPTER}" for role in (*_LOKR, *_LOHA)},
}
_KEY = re.compile("(?P<layer>.+?)(?:{})".format("|".join(f"(?P<{role}>{end})" for role, end in _ENDINGS.items())))

# Unsupported kinds of adapter and their key patterns, for error messages.
_OTHER_KINDS = {
    "an OFT or BOFT adapter": r"\.b?oft_",
    "a GLoRA adapter": r"\.[ab][12]\.weight$",
    "an (IA)^3 adapter": r"\.on_input$|\.ia3_l",
    "a T-LoRA adapter": r"\.lambda_layer$",
    "a bundled embedding": r"^bundle_emb\.|^emb_params$",
    "a set of whole weights": r"\.(?:set_weight|weight|bias|scale)$",
}

# PEFT settings under which the tensors mean something other than a change to the unmodified model.
_PEFT_VARIANTS = (
    "alora_invocation_tokens",
    "fan_in_fan_out",
    "layer_replication",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
)
_CHANGES_BASE = re.compile("pissa|olora|corda|loftq|lora_ga")


@dataclass
class LayerKeys:
    """The keys of the tensors that a file has for one layer, by role."""

    name: str
    keys: dict[str, str] = field(default_factory=dict)


class LoraFile:
    """The header of a LoRA file. The constructor raises ValueError for keys or settings that are not supported."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with safetensors.safe_open(path, "pt") as tensors:
            keys, self._header = list(tensors.keys()), tensors.metadata() or {}
        self.layers = group_by_layer(keys)
        self._has_alpha_keys = any("alpha" in layer.keys for layer in self.layers)
        self._peft_configs = _read_peft_configs(path, self._header)

    def factor(self, layer: LayerKeys, alpha: float | None, rank: int | None) -> float:
        """Return the multiplier of a layer's update, from the layer's own `alpha` or else the file's settings.

        `rank` is None for an update that is not a low-rank product.
        """
        if alpha is not None:
            return alpha / rank if rank else 1.0
        name = layer.name.removeprefix("base_model.model.")
        component, _, within = name.partition(".")
        if component in self._peft_configs:
            return _peft_factor(self._peft_configs[component], within, rank)
        if "" in self._peft_configs:
            return _peft_factor(self._peft_configs[""], name, rank)
        if rank is None or self._has_alpha_keys:
            return 1.0
        if alpha := self._number("lora_alpha"):  # small layers may have a lower rank, and still the same factor
            return alpha / (self._number("lora_rank") or rank)
        # A file converted from kohya's keys has its alpha folded into the weights, but may keep kohya's header.
        kohya_alpha = None if ".lora_A" in layer.keys.get("down", "") else self._number("ss_network_alpha")
        alpha = self._number("alpha") or self._number("network_alpha") or kohya_alpha
        return alpha / rank if alpha else 1.0

    def _number(self, key: str) -> float | None:
        try:
            number = float(self._header[key])
        except (KeyError, ValueError):  # trainers write "None" and "Dynamic" too
            return None
        return number if math.isfinite(number) else None


def flattened(name: str) -> str:
    """Return a layer's name as kohya writes it. Names are compared in this form, as the dots cannot be restored."""
    return name.replace(".", "_")


def group_by_layer(keys: list[str]) -> list[LayerKeys]:
    layers: dict[str, LayerKeys] = {}
    unknown = []
    for key in keys:
        if not (match := _KEY.fullmatch(re.sub(r"\.diff_m$", ".modulation.diff", key))):
            unknown.append(key)
            continue
        layer, role = layers.setdefault(flattened(match["layer"]), LayerKeys(match["layer"])), str(match.lastgroup)
        if layer.keys.setdefault(role, key) != key:
            raise ValueError(f"{layer.keys[role]} and {key} are two values for one tensor")
    if not layers:
        raise ValueError(f"it holds no LoRA weights{f'; {_not_understood(unknown)}' if unknown else ''}")
    if unknown:
        raise ValueError(_not_understood(unknown))
    return list(layers.values())


def _not_understood(keys: list[str]) -> str:
    for kind, pattern in _OTHER_KINDS.items():
        if found := [key for key in keys if re.search(pattern, key)]:
            return f"{some_of(found)} is from {kind}, which is not supported"
    return f"{some_of(keys)} is not a tensor of a LoRA, DoRA, LoKr, LoHa or diff"


def peft_config_of(path: Path) -> Path | None:
    """Return the PEFT config beside a file, if any. Among several files, it applies to the one with PEFT's name."""
    config = path.with_name(PEFT_CONFIG)
    if config.is_file() and (path.name == PEFT_WEIGHTS or len(list(path.parent.glob("*.safetensors"))) == 1):
        return config
    return None


def _read_peft_configs(path: Path, header: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Return PEFT's settings by component, or under "" for the whole file."""
    if text := header.get("lora_adapter_metadata") or header.get("lora_config"):
        source = "the PEFT settings in its header"
    elif file := peft_config_of(path):
        source, text = PEFT_CONFIG, file.read_text(errors="replace")
    else:
        return {}
    try:
        settings = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{source} is not a JSON object") from error
    configs: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        component, _, name = str(key).rpartition(".")
        configs.setdefault(component, {})[name] = value
    for config in configs.values():
        unsupported = [name for name in _PEFT_VARIANTS if config.get(name)]
        if config.get("peft_type") not in (None, "LORA", "LOKR", "LOHA"):
            unsupported.append("peft_type")
        if _CHANGES_BASE.match(str(config.get("init_lora_weights"))):
            unsupported.append("init_lora_weights")
        if unsupported:
            raise ValueError(f"{unsupported[0]} is {config[unsupported[0]]} in {source}, which is not supported")
    return configs


def _peft_factor(config: Mapping[str, Any], name: str, rank: int | None) -> float:
    def setting(patterns: str, default: Any) -> Any:
        matching = (value for key, value in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", name))
        return next(matching, default)

    try:
        rank = rank or setting("rank_pattern", config.get("r"))
        alpha = setting("alpha_pattern", config.get("lora_alpha", config.get("alpha")))
        if alpha is None or rank is None:
            return 1.0
        return float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else float(rank))
    except (AttributeError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise ValueError(f"its PEFT settings give no alpha and rank for {name} ({error})") from error
