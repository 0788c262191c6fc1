"""The request that a PNG or MP4 carries, as a JSON map of option names."""

from pathlib import Path
from typing import Any

from impasto.errors import RequestError
from impasto.utils.files import read_bytes, reason
from impasto.utils.parsing import parse_json

PNG_KEY = "impasto"
MP4_TAG = "comment"
CARRIERS = (".png", ".mp4")


def read_record(path: Path) -> Any:
    try:
        text = _in_png(path) if path.suffix.lower() == ".png" else _in_mp4(path)
    except RequestError:
        raise
    except Exception as error:  # the readers raise many types for a damaged file
        raise RequestError(f"cannot read {path} ({reason(error)}); check the file", "config") from error
    if not (text or "").startswith("{"):
        raise RequestError(f"{path} carries no request; give a file as Impasto wrote it", "config")
    return parse_json(str(text), f"the request in {path}", "config")


def _in_png(path: Path) -> Any:
    from PIL import UnidentifiedImageError

    from impasto.media.opening import MAX_IMAGE_BYTES, open_image

    try:
        with open_image(read_bytes(path, "config", MAX_IMAGE_BYTES), ["PNG"]) as picture:
            return picture.info.get(PNG_KEY)
    except UnidentifiedImageError as error:
        raise ValueError("it is not a PNG") from error


def _in_mp4(path: Path) -> Any:
    import av

    # An open file, so that FFmpeg cannot take the name for a URL.
    with path.open("rb") as file, av.open(file, "r", format="mp4", metadata_errors="replace") as container:
        return container.metadata.get(MP4_TAG)
