"""Finding an attachment's files. A source is a local path, a hub id, or a hub id followed by a path inside it."""

import hashlib
import json
import logging
import os
import posixpath
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import safetensors.torch
import torch

from impasto.errors import RequestError
from impasto.models import sources

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")  # the preferred one first
_SAMPLE_BYTES = 1 << 16
_MAX_LISTED = 12


def is_file(source: str) -> bool:
    return source.endswith(SUFFIXES) and not os.path.isdir(os.path.expanduser(source))


def is_local(source: str) -> bool:
    return os.path.exists(os.path.expanduser(source))


def reading(source: str) -> AbstractContextManager[None]:
    """Turn whatever the libraries raise while a source is read into a one-line ModelError."""
    return sources.loading(source, is_local(source))


@contextmanager
def without_log(logger_name: str, text: str) -> Iterator[None]:
    """Drop a message that one of diffusers' loaders always causes, and that does not apply."""

    def keep(record: logging.LogRecord) -> bool:
        return text not in record.getMessage()

    logger = logging.getLogger(logger_name)
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


def require(source: str, field: str) -> None:
    """Refuse a source that is neither on the disk nor of a form that the hub could have."""
    is_hub_id = sources.is_hub_id(source) and not is_file(source) and not os.path.isdir(Path(source).parts[0])
    if not (is_local(source) or is_hub_id or sources.hub_file(source)):
        raise RequestError(f"{source} does not exist; give a file, a folder or a hub id", field)


def names_in(folder: str) -> list[str]:
    """Return the relative paths of the files in a folder, here or on the hub, and in its subfolders."""
    path = Path(os.path.expanduser(folder))
    location = (folder, "") if sources.is_hub_id(folder) else sources.hub_file(folder)
    if path.is_dir() or location is None or os.path.isdir(path.parts[0]):
        return _local_names(path)
    repository, subfolder = location
    if not (names := sources.hub_file_sizes(repository, None)):  # offline, only the cached files can be loaded
        return _local_names(Path(hub.snapshot_download(repository, local_files_only=True), subfolder))
    prefix = posixpath.join(subfolder, "") if subfolder else ""
    return sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))


def _local_names(folder: Path) -> list[str]:
    found = (file for pattern in ("*", "*/*") for file in folder.glob(pattern) if file.is_file())
    return sorted(file.relative_to(folder).as_posix() for file in found)


def fetch(folder: str, name: str) -> Path:
    return sources.fetch(posixpath.join(folder, name))


def read_config(folder: str, name: str = "config.json") -> dict[str, Any]:
    return dict(json.loads(fetch(folder, name).read_bytes()))


def fetch_weights(folder: str) -> tuple[list[Path], str | None]:
    """Download the weights of the model in a folder. Return their files, and the variant if it has no plain ones."""
    names = [name for name in names_in(folder) if "/" not in name]
    variant = sources.needed_variant(names)
    if not (weights := sources.weight_names(names, variant)):
        raise ValueError("it has no weights under the names that diffusers and transformers read")
    for index in (name for name in names if ".index." in name):
        fetch(folder, index)
    return [fetch(folder, name) for name in weights], variant


def only_file(source: str, field: str, ignored: Sequence[str] = ()) -> str:
    """Return a source that is a file, or else the one weight file in its folder whose path has none of `ignored`."""
    require(source, field)
    if is_file(source):
        return source
    names = [name for name in names_in(source) if not any(word in name for word in ignored)]
    by_stem = {name.removesuffix(suffix): name for suffix in SUFFIXES[::-1] for name in names if name.endswith(suffix)}
    if len(found := sorted(by_stem.values())) != 1:
        listing = ", ".join(found[:_MAX_LISTED]) + ", and more" * (len(found) > _MAX_LISTED) or "no weight file"
        raise RequestError(f"{source} has {listing}; give one, as {posixpath.join(source, 'FILE')}", field)
    return posixpath.join(source, found[0])


def read_weights(file: Path) -> Any:
    """Map a file's tensors into memory. A pickle may hold only tensors and plain data."""
    if file.suffix == ".safetensors":
        return safetensors.torch.load_file(file)
    try:
        return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except OSError:
        raise
    except Exception as error:  # torch would advise to let the file run code
        raise ValueError("it is not a PyTorch file that holds only tensors") from error


def fingerprint(files: Iterable[Path]) -> str:
    """Return a hash of the files' sizes and of a sample of their bytes, which does not depend on their paths."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            stream.seek((size := file.stat().st_size) // 2)
            digest.update(b"%d:%b" % (size, stream.read(_SAMPLE_BYTES)))
    return digest.hexdigest()[:16]
