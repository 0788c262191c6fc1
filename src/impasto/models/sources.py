"""Where weights come from: telling hub ids from local paths, choosing among files, and reporting load errors."""

import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from impasto.errors import ImpastoError, ModelError, RequestError, one_line
from impasto.models.devices import device_limit, out_of_memory

_NAME = r"\w[\w.-]*"
_SHARD = r"(-\d+-of-\d+)?"
_WEIGHTS = re.compile(rf"((diffusion_)?pytorch_)?model{_SHARD}(\.(?P<variant>\w+))?{_SHARD}\.(safetensors|bin)")
PRECISIONS = ("fp32", "bf16", "fp16")  # variants that differ only in precision, the best first
HUB_UNREACHABLE = (httpx.TransportError, hub_errors.OfflineModeIsEnabled, hub_errors.HfHubHTTPError)


def is_hub_id(text: str, needs_owner: bool = True) -> bool:
    """Whether `text` has the form of a hub id. The hub's oldest models have no owner."""
    return re.fullmatch(rf"({_NAME}/){'' if needs_owner else '?'}{_NAME}", text) is not None


def hub_file(text: str) -> tuple[str, str] | None:
    """Split OWNER/REPOSITORY/FILE into the repository and the file. Return None if OWNER is a local folder."""
    match = re.fullmatch(rf"({_NAME}/{_NAME})/(.+)", text)
    return (match[1], match[2]) if match and not os.path.isdir(Path(text).parts[0]) else None


def is_file(text: str) -> bool:
    """Whether `text` is a local file, or has the form of a file on the hub."""
    return os.path.isfile(os.path.expanduser(text)) or hub_file(text) is not None


def fetch(text: str) -> Path:
    if (location := hub_file(text)) is None:
        return Path(os.path.expanduser(text))
    with _hub_errors(text):
        return Path(hub.hf_hub_download(*location))


def file_size(text: str) -> int:
    """Return the size in bytes of a local file or one on the hub, without downloading it."""
    if (location := hub_file(text)) is None:
        return os.path.getsize(fetch(text))
    with _hub_errors(text):
        return hub.get_hf_file_metadata(hub.hf_hub_url(*location)).size or 0


@functools.lru_cache(maxsize=8)
def hub_file_sizes(repository: str, revision: str | None) -> dict[str, int]:
    with suppress(*HUB_UNREACHABLE):
        files = hub.model_info(repository, revision=revision, files_metadata=True).siblings or ()
        return {file.rfilename: file.size or 0 for file in files}
    return {}


@contextmanager
def _hub_errors(text: str) -> Iterator[None]:
    """A mistyped relative path has the form of a file on the hub, so the error names both."""
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise _gated(text) from error
    except (OSError, ValueError, httpx.HTTPError) as error:
        cause = f"{text} is no file here, and cannot be had from the hub ({one_line(error, 200)})"
        raise ModelError(f"{cause}; check the path") from error


def _gated(name: str) -> ModelError:
    return ModelError(f"{name} is gated; accept its terms on the hub and run `hf auth login`")


def weight_names(names: Iterable[str], variant: str | None) -> list[str]:
    """Choose among a folder's files as the libraries do: the variant if it is there, and safetensors before .bin."""
    found = [(name, match) for name in sorted(names) if (match := _WEIGHTS.fullmatch(name))]
    for wanted in itertools.product((variant, None), (".safetensors", ".bin")):
        if files := [name for name, match in found if (match["variant"], Path(name).suffix) == wanted]:
            return files
    return []


def needed_variant(files: Iterable[str]) -> str | None:
    """Return the variant to load from a repository with these paths, if some component has no plain weights."""
    variants = defaultdict(set)
    for folder, _, name in (path.rpartition("/") for path in files):
        if match := _WEIGHTS.fullmatch(name):
            variants[folder].add(match["variant"])
    without_plain = [found for found in variants.values() if None not in found]
    shared = set.intersection(*without_plain) if without_plain else set()
    if without_plain and len(shared) != 1 and shared.isdisjoint(PRECISIONS):
        choices = ", ".join(sorted(set.union(*without_plain)))
        raise RequestError(f"is needed, as the model has only the variants {choices}; name one", "variant")
    return next((name for name in (*PRECISIONS, *shared) if name in shared), None)


@contextmanager
def loading(name: str, is_local: bool) -> Iterator[None]:
    """Turn whatever the libraries raise while loading a model into a one-line ModelError."""
    try:
        yield
    except ImpastoError:
        raise
    except hub_errors.GatedRepoError as error:
        raise _gated(name) from error
    except Exception as error:
        if out_of_memory(error):
            remedy = f"`impasto info {name}` gives flags that need less"
            raise ModelError(f"memory ran out while {name} was loading ({one_line(error, 200)}); {remedy}") from error
        if limit := device_limit(error):
            raise ModelError(f"cannot load the model {name}, as {limit}") from error
        remedy = "check its files" if is_local else "give a folder, or a hub id that you can reach"
        raise ModelError(f"cannot load the model {name} ({one_line(error)}); {remedy}") from error
