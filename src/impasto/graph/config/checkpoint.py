"""What a checkpoint says of itself, which picks and shapes a model's own graph."""

import os
from pathlib import Path
from typing import Any

from impasto.errors import RequestError, one_line
from impasto.utils.files import read_json


def settings_in(model_path: str) -> dict[str, Any]:
    """The config.json of a folder or a hub id. Empty if that holds no map."""
    file = Path(os.path.expanduser(model_path), "config.json")
    if not os.path.isdir(file.parent):
        from huggingface_hub import hf_hub_download

        try:
            file = Path(hf_hub_download(model_path, "config.json"))
        except Exception as error:
            cause = f"{model_path} is no folder, and its config.json cannot be fetched ({one_line(error, 120)})"
            raise RequestError(f"{cause}; check the name", "model_path") from error
    settings = read_json(file, "model_path")
    return settings if isinstance(settings, dict) else {}
