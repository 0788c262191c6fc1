"""The peers' rules, put together for one command."""

from collections.abc import Collection, Mapping

from impasto.peers import sglang_flags, vllm_flags
from impasto.utils.rules import Rules, equals
from impasto.utils.schema import listed

_NESTED = ("vae_config", "dit_config", "component_weights_paths", "component_quantizations", "component_precisions")
_LORA_DEFAULTS = {"lora_nickname": "default", "lora_scale": 1}


def rules_for(fields: Collection[str], is_file: bool = False) -> Rules:
    """Return the rules for a command that takes `fields`. A name of its own never means a peer's option."""
    in_files = sglang_flags.CONFIG_KEYS if is_file else {}
    own = {name: sglang_flags.VALUES.get(name) for name in fields}
    return {**in_files, **sglang_flags.FLAGS, **vllm_flags.FLAGS, **own}


def flattened(values: Mapping[str, object]) -> dict[str, object]:
    """Give the keys of SGLang's nested sections the dotted names of their flags."""
    flat: dict[str, object] = {}
    for name, value in values.items():
        if name in _NESTED and isinstance(value, Mapping):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = value
    return flat


def image_note(values: Mapping[str, object]) -> list[str]:
    """Return a note if SGLang would give each prompt one of the images, where each gets all of them here."""
    prompts, images = (listed(values.get(name)) or [] for name in ("prompt", "image_path"))
    if len(images) > 1 and (len(prompts) == len(images) or values.get("prompt_path")):
        return ["each prompt gets all the images; to pair them as SGLang does, make a request for each prompt"]
    return []


def without_idle_lora(values: Mapping[str, object]) -> dict[str, object]:
    """Drop SGLang's defaults for a LoRA from the options of a model that is loaded without one."""
    if values.get("lora_path"):
        return dict(values)
    given = {name: listed(values.get(name)) or [] for name in _LORA_DEFAULTS}
    idle = [name for name, items in given.items() if len(items) == 1 and equals(items[0], _LORA_DEFAULTS[name])]
    return {name: value for name, value in values.items() if name not in idle}
