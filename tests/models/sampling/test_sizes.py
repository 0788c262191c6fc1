"""The size of edits: the input's shape, or the size asked for. Stock diffusers gets the same size by hand."""

import diffusers as D
import pytest
import torch
from PIL import Image

from impasto import RequestError
from impasto.engine.processor import RequestProcessor
from impasto.models.checkpoint import Checkpoint
from impasto.models.sampling.signature import signature_of
from impasto.models.sampling.sizing import Sizing, sizing_of
from impasto.options import ModelOptions

import real_size
import tiny
from helpers import arrays, same, stock, stock_pipeline
from loading import load

CALL = dict(prompt="a fox", num_inference_steps=2, strength=1.0)
PORTRAIT = tiny.GRADIENT.resize((64, 96))
MASK = PORTRAIT.convert("L")
DERIVED = dict.fromkeys(("width", "height"), "the shape of the input")


def admitted(path, shape, loaded=None, **values):
    processor = RequestProcessor(Checkpoint(ModelOptions(model_path=path)), loaded or {})
    return processor.admit(dict(prompt="a fox", image_path=Image.new("RGB", shape), **values))


def size_of(resolved):
    return resolved.arguments.get("width"), resolved.arguments.get("height")


@pytest.mark.parametrize(
    ("family", "name", "masked", "size"),
    [
        ("sd", "StableDiffusionInpaint", True, (48, 72)),
        ("sdxl", "StableDiffusionXLInpaint", True, (48, 72)),
        ("sd3", "StableDiffusion3Img2Img", False, (32, 48)),
    ],
)
def test_an_edit_with_no_size_keeps_its_shape(family, name, masked, size, engine, folder):
    image, mask = PORTRAIT.resize((128, 192)), {"mask_image": MASK.resize((128, 192))} if masked else {}
    result = engine(family).generate(seed=1, image_path=image, mask_path=mask.get("mask_image"), **CALL)
    assert result.images[0].size == size
    assert DERIVED.items() <= result.defaults.items()
    assert not result.warnings
    pipe = stock_pipeline(folder(family), getattr(D, f"{name}Pipeline"))
    assert same(arrays(result), stock(pipe, 1, image=image, width=size[0], height=size[1], **mask, **CALL))
    assert same(arrays(engine(family).generate(**result.requests[0].given())), arrays(result))


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    return real_size.write_configs("FLUX.1-dev", tmp_path_factory.mktemp("real"))


@pytest.mark.parametrize(
    ("shape", "asked", "size"),
    [
        ((4032, 3024), {}, (1152, 864)),  # a phone's photo, scaled to the model's area
        ((1024, 1536), {}, (1024, 1536)),
        ((512, 768), {}, (512, 768)),
        ((1000, 750), {}, (960, 720)),
        ((64, 96), {}, (832, 1248)),
        ((512, 512), {}, (None, None)),  # the pipeline's default has this shape already
        ((3000, 2990), {}, (None, None)),
        ((512, 768), {"width": 640}, (640, 960)),
        ((512, 768), {"height": 500}, (336, 500)),
    ],
)
def test_the_rule_at_real_size(shape, asked, size, flux):
    resolved = admitted(flux, shape, **asked)
    assert size_of(resolved) == (resolved.request.width, resolved.request.height) == size
    assert not resolved.warnings


def test_a_size_given_when_loading_is_the_largest_area(flux):
    loaded = dict(width=512, height=512)
    assert size_of(admitted(flux, (512, 768), loaded)) == (416, 624)
    assert size_of(admitted(flux, (900, 900), loaded)) == (512, 512)


def test_a_pipeline_that_scales_to_an_area_delivers_the_size(folder):
    call = dict(prompt="a fox", num_inference_steps=2, width=32, _auto_resize=False)
    with load(folder("flux"), pipeline_class_name="FluxKontextPipeline") as engine:
        result = engine.generate(seed=1, image_path=PORTRAIT, diffusers_kwargs=call)
    pipe = stock_pipeline(folder("flux"), D.FluxKontextPipeline)
    assert result.images[0].size == (32, 48)
    assert same(arrays(result), stock(pipe, 1, image=PORTRAIT, height=48, max_area=32 * 48, **call))


@pytest.mark.filterwarnings("ignore::impasto.ImpastoWarning")
def test_a_derived_size_is_not_said_to_be_asked_for(folder):
    call = dict(prompt="a fox", num_inference_steps=1, max_area=32 * 48, _auto_resize=False)
    with load(folder("flux"), pipeline_class_name="FluxKontextPipeline") as engine:
        result = engine.generate(image_path=PORTRAIT, diffusers_kwargs=call)
    assert "width: 832 follows the input's shape, and the model adjusted it to 32" in result.warnings


def test_the_command_shows_no_warning_of_an_edit_that_is_as_asked(folder, cli):
    PORTRAIT.save("in.png")
    flags = "--prompt", "a fox", "--num-inference-steps", 1, "--strength", 1, "--image-path", "in.png"
    run = cli("generate", folder("sdxl"), *flags)  # which casts its VAE, and diffusers logs that
    assert run.status == 0 and "warning" not in run.err


def test_the_command_delivers_a_size_and_its_record_repeats_it(folder, cli):
    PORTRAIT.save("in.png")
    flags = "--prompt", "a fox", "--num-inference-steps", 2, "--image-path", "in.png", "--height", 48
    named = "--pipeline-class-name", "StableDiffusionImg2ImgPipeline"
    assert cli("generate", folder("sd"), *flags, *named, "--output-file-path", "a.png").status == 0
    assert cli("generate", "--config", "a.png", "--output-file-path", "b.png").status == 0
    with Image.open("a.png") as first, Image.open("b.png") as second:
        assert first.size == (32, 48)
        assert first.tobytes() == second.tobytes()
        assert named[1] in second.text["impasto"]


@pytest.mark.parametrize(
    ("names", "sizing"),
    [
        (
            "FluxImg2Img FluxInpaint FluxFill QwenImageImg2Img QwenImageInpaint StableDiffusion3Img2Img "
            "StableDiffusionXLInpaint WanImageToVideo WanVideoToVideo WanVACE LTX2ImageToVideo CogVideoXVideoToVideo",
            Sizing(is_edit=True, stretches=True),
        ),
        ("StableDiffusionImg2Img StableDiffusionXLImg2Img ZImageImg2Img", Sizing(True, True, True, True)),
        ("Flux2 Flux2Klein QwenImageEdit QwenImageEditPlus", Sizing(is_edit=True, chooses_size=True)),
        ("Flux StableDiffusionXL Wan", Sizing()),
    ],
)
def test_what_is_read_from_the_pipelines_source(names, sizing):
    """It fails if a new diffusers words these pipelines in a way that `sizing_of` does not follow."""
    found = {name: sizing_of(signature_of(getattr(D, f"{name}Pipeline"))) for name in names.split()}
    assert found == dict.fromkeys(found, sizing)


def test_a_pipeline_that_swaps_its_sides_runs_squares(tmp_path):
    (tmp_path / "model_index.json").write_text('{"_class_name": "KandinskyImg2ImgCombinedPipeline"}')
    assert size_of(admitted(tmp_path, (600, 900))) == (None, None)
    resolved = admitted(tmp_path, (600, 900), width=768)
    assert size_of(resolved) == (768, 768) and "another shape" in resolved.warnings[0]


def test_a_portrait_gives_a_portrait_video(folder):
    assert size_of(admitted(folder("wan22-i2v"), (1200, 1600))) == (528, 704)
    assert size_of(admitted(folder("wan22-i2v"), (1920, 1080))) == (None, None)  # 832 x 480 stands for 16:9
    assert size_of(admitted(folder("ltx2"), (1200, 1800))) == (512, 768)


@pytest.mark.parametrize("family", ["sd", "zimage", "flux2klein", "qwenimage-edit", "longcat-edit"])
def test_a_pipeline_that_follows_its_input_is_left_alone(family, folder):
    resolved = admitted(folder(family), (640, 960))
    assert size_of(resolved) == (None, None)
    assert resolved.arguments["image"].size == (640, 960)


@pytest.mark.parametrize(("family", "name"), [("sd", "StableDiffusionImg2Img"), ("zimage", "ZImageImg2Img")])
@pytest.mark.parametrize(("asked", "size"), [(dict(width=32), (32, 48)), (dict(width=64, height=32), (64, 32))])
@pytest.mark.filterwarnings("ignore:the input is")
def test_a_size_is_delivered_by_resizing_the_input(family, name, asked, size, engine, folder):
    result = engine(family).generate(seed=1, image_path=PORTRAIT, **asked, **CALL)
    pipe = stock_pipeline(folder(family), getattr(D, f"{name}Pipeline"))
    assert same(arrays(result), stock(pipe, 1, image=PORTRAIT.resize(size, Image.Resampling.LANCZOS), **CALL))
    assert (result.request.width, result.request.height) == result.images[0].size == size
    assert ["the input is 64x96 and the output 64x32" in w for w in result.warnings] == [True] * (size == (64, 32))


def test_a_size_that_cannot_be_delivered_is_refused(engine):
    with pytest.raises(RequestError, match="width: must be a multiple of 8, not 60; try 56 or 64"):
        engine("sd").submit(image_path=PORTRAIT, width=60, **CALL)
    with pytest.raises(RequestError, match=r"width: .* a tensor or array is not resized"):
        engine("sd").submit(image_path=torch.rand(1, 3, 64, 64), width=32, **CALL)
    with pytest.raises(RequestError, match="width: LongCatImageEditPipeline does not take it"):
        engine("longcat-edit").submit("a fox", image_path=PORTRAIT, width=32)


def test_a_modular_pipeline_keeps_the_shape_too(folder):
    assert size_of(admitted(folder("qwenimage-modular"), (4000, 6000))) == (832, 1248)
    assert size_of(admitted(folder("ltx2-modular"), (1200, 1800))) == (448, 672)
    assert size_of(admitted(folder("flux3"), (1200, 1800))) == (None, None)  # its images are references
