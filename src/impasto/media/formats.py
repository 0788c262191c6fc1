"""The kinds of output, the file formats that can hold each, and the naming of output files."""

import re
import sys
import unicodedata
from pathlib import Path
from typing import Literal

from impasto.errors import RequestError
from impasto.request import Request

OutputKind = Literal[
    "picture", "video", "sound", "video with sound"
]  # public: `Result.kind` and the model card's `output`
SavedKind = OutputKind | Literal["latents", "image with floats", "video with floats"]
KIND_NAMES = {"picture": "images", "video": "video", "sound": "audio", "video with sound": "video with audio"}

# The first extension of each kind is its default.
FORMATS: dict[SavedKind, tuple[str, ...]] = {
    "picture": (".png", ".jpg", ".jpeg", ".webp", ".gif"),
    "video": (".mp4", ".gif", ".webp"),
    "sound": (".wav", ".flac"),
    "video with sound": (".mp4", ".gif", ".webp", ".wav", ".flac"),
    "latents": (".safetensors",),
}
FORMATS |= {
    "image with floats": (*FORMATS["picture"], ".safetensors"),
    "video with floats": (*FORMATS["video"], ".safetensors"),
}


def saved_kind(kind: OutputKind | None, request: Request, has_floats: bool) -> SavedKind | None:
    """Return the key of FORMATS for a request's outputs. Some pipelines do not declare their `kind`."""
    if gives_latents(request):
        return "latents"
    if kind and has_floats:
        return "image with floats" if kind == "picture" else "video with floats"
    return kind


def gives_latents(request: Request) -> bool:
    return (request.diffusers_kwargs or {}).get("output_type") == "latent"


def check_format(path: Path, kind: SavedKind | None) -> None:
    """Refuse an extension that cannot hold `kind`; if the kind is unknown, one that is no output format at all."""
    known = FORMATS[kind] if kind else sorted({suffix for suffixes in FORMATS.values() for suffix in suffixes})
    if path.suffix and path.suffix.lower() not in known:
        what = KIND_NAMES[kind].removesuffix("s") if kind in KIND_NAMES else kind or "output"
        otherwise = ', or set output_type to "latent"' if path.suffix.lower() in FORMATS["latents"] else ""
        raise RequestError(f"cannot save {what} as {path.name}; end the name in {', '.join(known)}{otherwise}")


def with_format(path: Path, kind: SavedKind) -> Path:
    """Validate the path's extension, or add the default one if it has none."""
    check_format(path, kind)
    return path if path.suffix else path.with_name(path.name + FORMATS[kind][0])


def companion(path: Path) -> Path | None:
    """Return the second file of a video with audio, for the track that the path's format cannot hold."""
    suffix = path.suffix.lower()
    return None if suffix == ".mp4" else path.with_suffix(".mp4" if suffix in FORMATS["sound"] else ".wav")


def numbered(path: Path, index: int, count: int) -> Path:
    return path if count == 1 else path.with_name(f"{path.stem}_{index}{path.suffix}")


def stem_for(prompt: str | None) -> str:
    """Return a short file name stem from a prompt, safe on any file system whatever the prompt holds."""
    text, encoding = unicodedata.normalize("NFC", prompt or "").lower(), sys.getfilesystemencoding()
    words = re.findall(r"[^\W_]+", text.encode(encoding, "replace").decode(encoding))
    return "-".join(words).encode()[:80].decode(errors="ignore").strip("-") or "output"
