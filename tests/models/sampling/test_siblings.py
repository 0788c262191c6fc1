"""The pipeline class that a request's inputs choose, and `pipeline_class_name`, which overrides that."""

import json
import shutil

import diffusers as D
import pytest

from impasto import RequestError
from impasto.models.checkpoint import Checkpoint
from impasto.models.sampling.siblings import pipeline_for
from impasto.options import ModelOptions

import tiny
from helpers import arrays, same, stock, stock_pipeline
from loading import load


def saved_as(source, name, path, **entries):
    """Copy a model, and have its index name another class."""
    shutil.copytree(source, path / "model")
    index = json.loads((source / "model_index.json").read_text())
    (path / "model/model_index.json").write_text(json.dumps(index | {"_class_name": name} | entries))
    return path / "model"


def chosen(path, given):
    return pipeline_for(Checkpoint(ModelOptions(model_path=path)), given.split()).name.removesuffix("Pipeline")


@pytest.mark.parametrize(
    ("family", "given", "expected"),
    [
        ("flux", "", "Flux"),
        ("flux", "image_path", "FluxImg2Img"),
        ("flux", "image_path mask_path", "FluxInpaint"),
        ("flux", "image_path padding_mask_crop mask_path", "FluxInpaint"),
        ("flux", "control_image_path", "Flux"),  # it has no ControlNet
        ("sd-pag", "image_path", "StableDiffusionPAGImg2Img"),
        ("flux2klein", "image_path", "Flux2Klein"),
        ("flux2klein", "image_path mask_path", "Flux2KleinInpaint"),
        ("ltx2", "image_path", "LTX2ImageToVideo"),
        ("ltx2", "conditions", "LTX2Condition"),
        ("ltx2", "image_crf prompt_attention_mask", "LTX2"),
        ("ltx2-i2v", "", "LTX2"),
        ("ltx2-i2v", "latents", "LTX2ImageToVideo"),
        ("wan21", "video_path", "WanVideoToVideo"),
        ("wan21", "image_path", "Wan"),  # image-to-video has weights of its own
        ("wan22", "video_path", "Wan"),  # video-to-video would leave out the second transformer
        ("wan22-i2v", "", "WanImageToVideo"),
        ("wan22-i2v", "video_path", "WanImageToVideo"),
        ("wan22-ti2v", "image_path last_image", "WanImageToVideo"),
        ("wan22-ti2v", "video_path", "Wan"),  # video-to-video has no timestep per token
        ("wan22-ti2v-i2v", "", "Wan"),
        ("hunyuanvideo15-i2v", "", "HunyuanVideo15ImageToVideo"),
    ],
)
def test_the_inputs_choose_the_class(family, given, expected, folder):
    assert chosen(folder(family), given) == expected


def test_a_refiner_is_not_run_from_text(folder, tmp_path):
    path = saved_as(folder("sdxl"), "StableDiffusionXLImg2ImgPipeline", tmp_path, requires_aesthetics_score=True)
    assert chosen(path, "") == "StableDiffusionXLImg2Img"
    assert chosen(path, "image_path mask_path") == "StableDiffusionXLInpaint"


def test_a_model_saved_for_images_runs_from_text(folder, tmp_path):
    with load(saved_as(folder("flux"), "FluxImg2ImgPipeline", tmp_path)) as engine:
        result = engine.generate(seed=1, **tiny.CALLS["flux"])
    assert same(arrays(result), stock(stock_pipeline(folder("flux")), 1, **tiny.CALLS["flux"]))


def test_a_video_runs_on_the_text_to_video_weights(engine, folder):
    frames, call = [tiny.GRADIENT.rotate(20 * k) for k in range(5)], dict(tiny.CALLS["flux"], strength=0.8)
    result = engine("wan21").generate(seed=1, video_path=frames, **call)
    pipe = stock_pipeline(folder("wan21"), D.WanVideoToVideoPipeline)
    assert same(arrays(result), stock(pipe, 1, video=frames, **call))


def test_a_refusal_names_the_class_that_the_weights_may_be_for(engine):
    with pytest.raises(
        RequestError, match=r"image_path: .* made for LongCatImageEditPipeline, .* --pipeline-class-name"
    ):
        engine("longcat").submit("a fox", image_path=tiny.GRADIENT)


def test_a_named_class_runs_as_stock_and_is_recorded(folder, cli):
    call = dict(tiny.CALLS["flux"], diffusers_kwargs={"max_area": 64 * 64, "_auto_resize": False})
    with load(folder("flux"), pipeline_class_name="FluxKontextPipeline") as engine:
        result = engine.generate(seed=1, image_path=tiny.GRADIENT, **call)
        with pytest.raises(RequestError, match=r"mask_path: .* load with --pipeline-class-name FluxKontextInpaint"):
            engine.submit("a fox", image_path=tiny.GRADIENT, mask_path=tiny.GRADIENT)
    pipe = stock_pipeline(folder("flux"), D.FluxKontextPipeline)
    assert same(arrays(result), stock(pipe, 1, image=tiny.GRADIENT, **call.pop("diffusers_kwargs"), **call))
    assert result.model["pipeline_class_name"] == "FluxKontextPipeline"
    described = cli("info", folder("flux"), "--pipeline-class-name", "FluxKontextPipeline").out
    assert "It is a FluxKontextPipeline" in described
    assert "it runs as" not in described


def test_a_component_that_the_named_class_does_not_take_is_not_read(folder, tmp_path):
    path = saved_as(folder("wan22"), "WanPipeline", tmp_path)
    for file in (path / "transformer_2").glob("*.safetensors"):
        file.unlink()
    frames, call = [tiny.GRADIENT] * 5, dict(tiny.CALLS["flux"], strength=0.8)
    with load(path, pipeline_class_name="WanVideoToVideoPipeline") as engine:
        result = engine.generate(seed=1, video_path=frames, **call)
    assert same(arrays(result), stock(stock_pipeline(path, D.WanVideoToVideoPipeline), 1, video=frames, **call))


@pytest.mark.parametrize(
    ("family", "name", "message"),
    [
        ("flux", "FluxImg2imgPipeline", "has no pipeline FluxImg2imgPipeline; did you mean FluxImg2ImgPipeline"),
        ("flux", "AutoencoderKL", "has no pipeline AutoencoderKL"),
        ("flux", "FluxControlNetPipeline", "needs controlnet, which this model lacks"),
        ("flux", "ZImagePipeline", "runs a ZImageTransformer2DModel, and this model has a FluxTransformer2DModel"),
        ("flux", "FluxModularPipeline", "needs a modular_model_index.json"),
        ("anima", "FluxPipeline", "needs a model_index.json"),
    ],
)
def test_a_class_that_cannot_run_is_refused(family, name, message, folder, no_weights):
    with pytest.raises(RequestError, match=f"pipeline_class_name: .*{message}"):
        load(folder(family), pipeline_class_name=name)
