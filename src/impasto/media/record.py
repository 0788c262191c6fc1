"""Reads the record of an output file: the options that generated it, stored in its metadata as a JSON object."""

from pathlib import Path

from impasto.errors import RequestError
from impasto.utils.files import read_bytes, reason
from impasto.utils.parsing import parse_json

PNG_KEY = "impasto"
SAFETENSORS_KEY = "impasto"
MP4_TAG = "comment"
RECORD_SUFFIXES = (".png", ".mp4", ".safetensors")


def read_record(path: Path) -> object:
    """Return the record of a file that was given to --config."""
    try:
        text = {".png": _in_png, ".mp4": _in_mp4, ".safetensors": _in_safetensors}[path.suffix.lower()](path)
    except RequestError:
        raise
    except Exception as error:  # the readers raise many types for a damaged file
        raise RequestError(f"cannot read {path} ({reason(error)}); check the file", "config") from error
    if not (text or "").startswith("{"):
        raise RequestError(f"{path} carries no request; give a file as Impasto wrote it", "config")
    return parse_json(str(text), f"the request in {path}", "config")


def _in_png(path: Path) -> str | None:
    from PIL import UnidentifiedImageError

    from impasto.media.opening import MAX_IMAGE_BYTES, open_image

    try:
        with open_image(read_bytes(path, "config", MAX_IMAGE_BYTES), ["PNG"]) as image:
            return image.info.get(PNG_KEY)
    except UnidentifiedImageError as error:
        raise ValueError("it is not a PNG") from error


def _in_safetensors(path: Path) -> str | None:
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get(SAFETENSORS_KEY)


def _in_mp4(path: Path) -> str | None:
    import av

    # An open file, so that FFmpeg cannot take the name for a URL.
    with path.open("rb") as file, av.open(file, "r", format="mp4", metadata_errors="replace") as container:
        return container.metadata.get(MP4_TAG)
