"""The samples that make up the fingerprint of a module in memory, equal to those of the files that it came from."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import diffusers
import huggingface_hub as hub
import torch

from impasto.models import sources
from impasto.models.formats.files import first_values, heads_of, samples_of
from impasto.models.in_memory.copies import is_plain

Samples = list[tuple[str, list[float]]]

_WRAPPERS = re.compile(r"\b(_orig_mod|base_layer)\.")  # of torch.compile and peft
_ATTACHED = re.compile(r"\.lora_|\.processor\.|^encoder_hid_proj\.image_projection_layers\.")  # LoRAs and IP-Adapters
_MIN_SHARE_LOADED = 0.9  # of a file's tensors; loading drops those that a model does not use


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return a module's stored tensors by their names in its files. Those that accelerate offloads are in its hooks."""
    weights = {}
    for path, layer in module.named_modules(remove_duplicate=False):
        offloaded = getattr(vars(layer).get("_hf_hook"), "weights_map", None)
        for name, tensor in (layer._parameters | layer._buffers).items():
            if tensor is not None and name not in layer._non_persistent_buffers_set:
                key = _WRAPPERS.sub("", f"{path}.{name}".lstrip("."))
                weights[key] = offloaded[name] if tensor.is_meta and offloaded is not None else tensor
    return weights


def samples_in_memory(module: diffusers.ModelMixin) -> Samples:
    """Return the samples that the module's files would have if it were saved, without its LoRAs and IP-Adapters."""
    weights = {key: weight for key, weight in weights_of(module).items() if not _ATTACHED.search(key)}
    return [(key, first_values(w) if _is_readable(w) else list(w.shape)) for key, w in weights.items()]


def samples_on_disk(module: diffusers.ModelMixin, name: str, pipeline_source: str | None) -> Samples | None:
    """Return the samples of the local files whose values the module still has, if there are any.

    They can differ from those in memory, since a cast rounds twice, and loading renames or quantizes some tensors.
    """
    weights = weights_of(module)
    for source in dict.fromkeys(filter(None, (module.config.get("_name_or_path"), pipeline_source))):
        for files in _weight_files(str(source), name):
            with suppress(Exception):  # the files may have been damaged since, which takes nothing from the module
                heads = {key: head for file in files for key, head in heads_of(file)}
                module._fix_state_dict_keys_on_load(heads)
                loaded = heads.keys() & weights.keys()
                if len(loaded) >= _MIN_SHARE_LOADED * len(heads) and all(
                    _is_cast(heads[k], weights[k]) for k in loaded
                ):
                    return samples_of(files)
    return None


def _weight_files(source: str, name: str) -> Iterator[list[Path]]:
    """Yield each variant of a component's files in a folder or in the hub's cache. Nothing is downloaded."""
    root = Path(os.path.expanduser(source))
    if not root.is_dir() and sources.is_hub_id(source, needs_owner=False):
        cached = (hub.try_to_load_from_cache(source, file) for file in (f"{name}/config.json", "config.json"))
        root = next((Path(file).parent for file in cached if isinstance(file, str)), root)
    for folder in filter(Path.is_dir, (root / name, root)):
        variants = (sources.weight_names(os.listdir(folder), variant) for variant in (None, *sources.PRECISIONS))
        yield from ([folder / file for file in names] for names in dict.fromkeys(map(tuple, variants)) if names)


def _is_cast(head: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether a weight starts with these stored values, in any precision that they may have passed through."""
    if not _is_readable(weight):
        return True  # it is quantized, so the other tensors must tell
    own = weight.detach().flatten()[: len(head)].cpu().double()
    casts = (head.to(dtype).to(weight.dtype) for dtype in (head.dtype, torch.bfloat16, torch.float16))
    return any(torch.equal(cast.double(), own) for cast in casts)


def _is_readable(weight: torch.Tensor) -> bool:
    return is_plain(weight) and not weight.is_meta
