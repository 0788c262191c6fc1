"""A VAE that runs out of memory runs again in tiles. Here the CPU's allocator refuses inputs over a size."""

import pytest
import torch

from impasto import GenerationError

import tiny
from helpers import arrays, same, stock
from loading import load, own_pipeline

pytestmark = pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")

SIDE = 128


def set_tiles(vae, side):
    """Enable tiles of `side` pixels, as a user of diffusers would."""
    if hasattr(vae, "tile_sample_stride_height"):
        vae.enable_tiling(side, side, side * 3 // 4, side * 3 // 4)
    else:
        vae.tile_latent_min_size = vae.tile_latent_min_size * side // vae.tile_sample_min_size
        vae.tile_sample_min_size = side
        vae.enable_tiling()


def limit_width(layer, max_width):
    def allocate(_, inputs):
        if inputs[0].shape[-1] > max_width:
            torch.empty(2**60, dtype=torch.uint8)

    return layer.register_forward_pre_hook(allocate)


@pytest.fixture
def loaded(family, folder):
    """An engine whose VAE has tiles of half the output's side, and has tiling off."""
    with load(folder(family)) as engine:
        vae = engine._model.pipeline.vae
        set_tiles(vae, SIDE // 2)
        vae.disable_tiling()
        yield engine, vae, tiny.CALLS[family] | dict(height=SIDE, width=SIDE, num_inference_steps=2)


@pytest.mark.parametrize("fits", [SIDE // 2, SIDE // 4])
@pytest.mark.parametrize("family", ["sd3", "wan22"])
def test_the_output_is_that_of_stock_tiles_and_no_step_is_repeated(family, fits, loaded, folder):
    (engine, vae, call), pipe = loaded, own_pipeline(folder(family))
    whole = engine.generate(seed=1, diffusers_kwargs=call)
    calls = engine.stats()["batch_sizes"][1]
    with limit_width(vae.decoder.conv_out, fits):
        tiled = engine.generate(seed=1, diffusers_kwargs=call)
    assert engine.stats()["batch_sizes"] == {1: 2 * calls}
    assert [*set(tiled.warnings) - set(whole.warnings)] == [
        "cpu ran out of memory, so the vae decoded in tiles, which changes the output slightly"
    ]
    set_tiles(pipe.vae, fits)
    assert same(arrays(tiled), stock(pipe, 1, **call)) and not same(arrays(tiled), arrays(whole))
    assert same(arrays(engine.generate(seed=1, diffusers_kwargs=call)), arrays(whole))


@pytest.mark.parametrize("family", ["wan22-i2v"])
def test_an_encode_is_retried_too(loaded):
    engine, vae, call = loaded
    with limit_width(vae.encoder.conv_in, SIDE // 2):
        assert any("encoded in tiles" in text for text in engine.generate(seed=1, diffusers_kwargs=call).warnings)


@pytest.mark.parametrize("family", ["sd3"])
def test_a_decode_that_fits_in_no_tiles_fails_and_leaves_the_vae_as_it_was(loaded):
    engine, vae, call = loaded
    with limit_width(vae.decoder.conv_out, 0), pytest.raises(GenerationError, match="ran out of memory"):
        engine.generate(seed=1, diffusers_kwargs=call)
    assert (vae.use_tiling, vae.tile_sample_min_size) == (False, SIDE // 2)
