"""The size of a component's weight files, found without downloading them."""

import functools
from contextlib import suppress

import httpx
import huggingface_hub as hub

from impasto.models import sources
from impasto.models.checkpoint import Checkpoint


def stored_bytes(checkpoint: Checkpoint, component: str) -> int:
    """The bytes of the base model's files for a component, or 0 if there are none or the hub cannot be asked."""
    if checkpoint.on_hub:
        sizes = _hub_sizes(checkpoint.base, checkpoint.options.revision)
    else:
        files = (file for file in checkpoint.folder.glob("*/*") if file.is_file())
        sizes = {file.relative_to(checkpoint.folder).as_posix(): file.stat().st_size for file in files}
    own = {path.partition("/")[2]: size for path, size in sizes.items() if path.startswith(f"{component}/")}
    variants = (checkpoint.options.variant, *sources.PRECISIONS)
    names = next(filter(None, (sources.weight_names(own, variant) for variant in variants)), [])
    return sum(own[name] for name in names)


@functools.lru_cache(maxsize=8)
def _hub_sizes(repository: str, revision: str | None) -> dict[str, int]:
    with suppress(httpx.TransportError, hub.errors.OfflineModeIsEnabled, hub.errors.HfHubHTTPError):
        files = hub.model_info(repository, revision=revision, files_metadata=True).siblings or ()
        return {file.rfilename: file.size or 0 for file in files}
    return {}
