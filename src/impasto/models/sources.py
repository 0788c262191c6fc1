"""Where weights come from: telling hub ids from paths, and what to say when either cannot be loaded."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub

from impasto.errors import ImpastoError, ModelError, one_line

_NAME = r"\w[\w.-]*"


def is_hub_id(text: str, needs_owner: bool = True) -> bool:
    """By its form alone. The hub's oldest models have no owner."""
    return re.fullmatch(rf"({_NAME}/){'' if needs_owner else '?'}{_NAME}", text) is not None


def hub_file(text: str) -> tuple[str, str] | None:
    """The repository and the file in OWNER/REPOSITORY/FILE, unless OWNER is a folder here."""
    match = re.fullmatch(rf"({_NAME}/{_NAME})/(.+)", text)
    return (match[1], match[2]) if match and not os.path.isdir(Path(text).parts[0]) else None


@contextmanager
def loading(name: str, is_local: bool) -> Iterator[None]:
    """Turn whatever the libraries raise into one line."""
    try:
        yield
    except ImpastoError:
        raise
    except hub.errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated; accept its terms on the hub and run `hf auth login`") from error
    except Exception as error:
        cure = "check its files" if is_local else "give a folder, or a hub id that you can reach"
        raise ModelError(f"cannot load the model {name} ({one_line(error)}); {cure}") from error
