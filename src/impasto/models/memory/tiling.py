"""Running a VAE again in tiles when the device runs out of memory."""

import functools
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from impasto.models.devices import out_of_memory, release_memory

_log = logging.getLogger(__name__)
# The attributes in which diffusers' VAEs keep their tiles' sides, strides and overlaps, in pixels or in latents.
_TILE_LENGTH = re.compile(r"tile_(sample|latent)_(min|stride|min_overlap)_(size|height|width)")
_MOST_HALVINGS = 3


def retry_in_tiles(name: str, vae: Any, device: torch.device) -> None:
    """Make `encode` and `decode` try ever smaller tiles after running out of memory, for that one call."""

    def retrying(method: Callable[..., Any], verb: str) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            attempts = [{}, *tilings(vae)]
            for settings in attempts:
                try:
                    with _attributes(vae, settings):
                        output = method(*args, **kwargs)
                    break
                except Exception as error:
                    if not out_of_memory(error) or settings is attempts[-1]:
                        raise
                release_memory(device)  # outside the handler, whose traceback holds the failed call's tensors
            if settings:
                tiles = "smaller tiles" if vae.use_tiling else "tiles"
                _log.warning(
                    f"{device} ran out of memory, so the {name} {verb} in {tiles}, which changes the output slightly"
                )
            return output

        return wrapper

    for method in ("encode", "decode"):
        if hasattr(vae, method) and hasattr(vae, "use_tiling"):
            setattr(vae, method, retrying(getattr(vae, method), f"{method}d"))


def tilings(vae: Any) -> Iterator[dict[str, Any]]:
    """The VAE's attributes for each tiling that takes less memory than it does now: its own tiles, then halves."""
    if not hasattr(vae, "use_tiling"):
        return
    lengths = _tile_lengths(vae)
    if not vae.use_tiling:
        yield {"use_tiling": True} | lengths
    if not lengths or (ratio := spatial_ratio(vae)) is None:
        return
    for _ in range(_MOST_HALVINGS):
        # A half must be a whole number of latents, and so must the quarter by which some VAEs overlap their tiles.
        if any(length % (2 * ratio if "sample" in key else 8) for key, length in lengths.items()):
            return
        lengths = {key: length // 2 for key, length in lengths.items()}
        yield {"use_tiling": True} | lengths


def tile_sides(vae: Any) -> list[int]:
    """The longer side, in pixels, of each tiling that a retry takes."""
    lengths = [[n for key, n in settings.items() if "sample" in key] for settings in tilings(vae)]
    return [max(each) for each in lengths if each]


def spatial_ratio(vae: Any) -> int | None:
    """The pixels along one side of a latent."""
    if ratio := vars(vae).get("spatial_compression_ratio") or vae.config.get("spatial_compression_ratio"):
        return int(ratio)
    levels = vae.config.get("block_out_channels") or vae.config.get("decoder_block_out_channels")
    return 2 ** (len(levels) - 1) if levels else None


def _tile_lengths(vae: Any) -> dict[str, int]:
    return {key: value for key, value in vars(vae).items() if _TILE_LENGTH.fullmatch(key) and type(value) is int}


@contextmanager
def _attributes(vae: Any, settings: dict[str, Any]) -> Iterator[None]:
    before = {key: getattr(vae, key) for key in settings}
    vars(vae).update(settings)
    try:
        yield
    finally:
        vars(vae).update(before)
