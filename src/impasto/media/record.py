"""The request that a PNG or MP4 carries, as a JSON map of option names."""

from pathlib import Path
from typing import Any

from impasto.errors import RequestError
from impasto.files import reason
from impasto.parsing import parse_json

PNG_KEY = "impasto"
MP4_TAG = "comment"
CARRIERS = (".png", ".mp4")


def read_record(path: Path) -> Any:
    import av
    from PIL import Image

    try:
        with path.open("rb") as file:  # an open file, so that FFmpeg cannot take the name for a URL
            if path.suffix.lower() == ".png":
                text = Image.open(file).info.get(PNG_KEY)
            else:
                with av.open(file, "r", format="mp4", metadata_errors="replace") as container:
                    text = container.metadata.get(MP4_TAG)
    except (OSError, ValueError, av.FFmpegError, Image.DecompressionBombError) as error:
        raise RequestError(f"cannot read {path} ({reason(error)}); check the file", "config") from error
    if not (text or "").startswith("{"):
        raise RequestError(f"{path} carries no request; give a file as Impasto wrote it", "config")
    return parse_json(str(text), f"the request in {path}", "config")
