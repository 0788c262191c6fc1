"""The tile sizes in which a VAE can run, for retrying after it runs out of memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import diffusers

# The attributes in which diffusers' VAEs keep their tiles' sides, strides and overlaps, in pixels or in latents.
_TILE_LENGTH = re.compile(r"tile_(sample|latent)_(min|stride|min_overlap)_(size|height|width)")
_MAX_HALVINGS = 3


def tilings(vae: diffusers.ModelMixin) -> Iterator[dict[str, int]]:
    """Yield the VAE attributes of each tiling that needs less memory than now: the VAE's own tiles, then halves."""
    if not hasattr(vae, "use_tiling"):
        return
    lengths = {key: value for key, value in vars(vae).items() if _TILE_LENGTH.fullmatch(key) and type(value) is int}
    if not vae.use_tiling:
        yield {"use_tiling": True} | lengths
    if not lengths or (ratio := spatial_ratio(vae)) is None:
        return
    for _ in range(_MAX_HALVINGS):
        # A half must be a whole number of latents, and so must the quarter by which some VAEs overlap their tiles.
        if any(length % (2 * ratio if "sample" in key else 8) for key, length in lengths.items()):
            return
        lengths = {key: length // 2 for key, length in lengths.items()}
        yield {"use_tiling": True} | lengths


def tile_sides(vae: diffusers.ModelMixin) -> list[int]:
    """Return the longer side, in pixels, of each tiling that a retry tries."""
    lengths = [[n for key, n in tiling.items() if "sample" in key] for tiling in tilings(vae)]
    return [max(each) for each in lengths if each]


def tile_side(vae: diffusers.ModelMixin) -> int | None:
    """Return the longer side, in pixels, of the tiles that the VAE is set to run in, or None if it runs whole."""
    sides = [n for key, n in vars(vae).items() if _TILE_LENGTH.fullmatch(key) and "sample" in key and type(n) is int]
    return max(sides) if sides and getattr(vae, "use_tiling", False) else None


def spatial_ratio(vae: diffusers.ModelMixin) -> int | None:
    """Return the VAE's spatial compression: the pixels along one side of a latent."""
    if ratio := vars(vae).get("spatial_compression_ratio") or vae.config.get("spatial_compression_ratio"):
        return int(ratio)
    levels = vae.config.get("block_out_channels") or vae.config.get("decoder_block_out_channels")
    return 2 ** (len(levels) - 1) if levels else None


def temporal_ratio(vae: diffusers.ModelMixin) -> int:
    """Return the VAE's temporal compression: the frames that one latent frame stands for."""
    key = "temporal_compression_ratio"
    return int(vars(vae).get(key) or vae.config.get(key) or vae.config.get("scale_factor_temporal") or 1)


@contextmanager
def use_tiling(vae: diffusers.ModelMixin, tiling: dict[str, int]) -> Iterator[None]:
    """Temporarily set the attributes of one of `tilings(vae)`."""
    before = {key: getattr(vae, key) for key in tiling}
    vars(vae).update(tiling)
    try:
        yield
    finally:
        vars(vae).update(before)
