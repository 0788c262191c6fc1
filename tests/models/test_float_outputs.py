"""Outputs that are no ordinary images: depth, normals, intrinsics, HDR video, and views of a 3D object."""

import inspect

import av
import numpy as np
import pytest
import safetensors.numpy
import torch
from diffusers import ShapEPipeline
from diffusers.pipelines.ltx2.export_utils import encode_hdr_tensor_to_mp4
from diffusers.pipelines.ltx2.pipeline_ltx2_hdr_lora import LTX2HDRReferenceCondition
from PIL import Image

from impasto import Engine, ImpastoWarning
from impasto.cli.main import main
from impasto.models.outputs import read_output
from impasto.models.sampling.signature import signature_of

from helpers import stock_pipeline
from tiny import conditioned, special

(PHOTO,) = conditioned.frames(1)


def predicted(folder, **call):
    return stock_pipeline(folder)(PHOTO, generator=torch.Generator().manual_seed(1), **call)


@pytest.mark.parametrize(("name", "outputs"), [("depth", 1), ("normals", 1), ("intrinsics", 2)])
def test_a_prediction_is_stocks_with_an_image_to_look_at(name, outputs, tmp_path):
    expected = predicted(special.build(name, tmp_path)).prediction
    with Engine.from_pretrained(tmp_path, dit_precision="fp32") as engine:
        result = engine.generate(image_path=PHOTO, seed=1)
    assert np.array_equal([each["prediction"] for each in result.floats], expected)
    assert len(result.save(tmp_path / "out.png")) == outputs
    shown = expected.squeeze() * 255
    if name == "normals":
        shown = np.asarray(stock_pipeline(tmp_path).image_processor.visualize_normals(expected)[0])
    assert np.abs(np.array(result.images, dtype=float).squeeze() - shown).max() <= 1


def test_the_command_saves_a_prediction_and_its_uncertainty_in_full_precision(tmp_path):
    folder, photo, file = special.build("depth", tmp_path / "model"), tmp_path / "photo.png", tmp_path / "d.safetensors"
    PHOTO.save(photo)
    extras = '{"ensemble_size": 3, "batch_size": 3, "output_uncertainty": true}'
    flags = ["--image-path", photo, "--seed", 1, "--dit-precision", "fp32", "--diffusers-kwargs", extras]
    assert main(["generate", *map(str, [folder, *flags, "--output-file-path", file])]) == 0
    saved = safetensors.numpy.load_file(file)
    expected = predicted(folder, ensemble_size=3, batch_size=3, output_uncertainty=True)
    assert saved.keys() == {"prediction", "uncertainty"}
    assert all(np.array_equal(saved[name], expected[name][0]) for name in saved)


def test_hdr_video_keeps_its_range_and_its_clipping_is_reported(tmp_path):
    folder, clip = special.build("ltx2-hdr", tmp_path / "model"), conditioned.frames(9)
    call = dict(prompt="a fox", height=64, width=64, num_frames=9, num_inference_steps=2, max_sequence_length=32)
    conditions = {"reference_conditions": LTX2HDRReferenceCondition(frames=clip)}
    generator = torch.Generator().manual_seed(1)
    (expected,) = stock_pipeline(folder)(**call, **conditions, generator=generator, output_type="np").frames
    with Engine.from_pretrained(folder, dit_precision="fp32") as engine, pytest.warns(ImpastoWarning, match="is HDR"):
        result = engine.generate(**call, diffusers_kwargs=conditions, seed=1)
    assert expected.max() > 1
    (file,) = result.save(tmp_path / "hdr.safetensors")
    assert np.array_equal(safetensors.numpy.load_file(file)["frames"], expected)
    # Both videos lose colour to 4:2:0, so their brightness is compared.
    encode_hdr_tensor_to_mp4(expected, tmp_path / "stock.mp4", 24, crf=0)
    with av.open(str(tmp_path / "stock.mp4")) as video:
        shown = np.array([frame.to_ndarray(format="gray") for frame in video.decode()], dtype=float)
    ours = np.array([Image.fromarray(frame).convert("L") for frame in result.frames[0]])
    assert np.abs(ours - shown).max() <= 2


def test_the_views_of_a_3d_object_are_a_video():
    views = np.random.default_rng(0).integers(256, size=(1, 20, 4, 4, 3))
    output = inspect.getmodule(ShapEPipeline).ShapEPipelineOutput(images=views / 255)  # its module moved in 0.44
    media = read_output(output, pipeline=None)
    assert np.array_equal(media.frames, views)
    assert not media.images
    assert signature_of(ShapEPipeline).kind == "video"
