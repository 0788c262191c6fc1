"""Models that bring their own code, and pinned revisions."""

import os
import shutil
import subprocess
import sys

import diffusers
import pytest
from PIL import Image

from impasto import Engine, ImpastoWarning, ModelError, RequestError

from helpers import arrays, close, error_line, same, stock, stock_pipeline
from own_code import OWN_LOOP

SUBCLASS = """
from diffusers import DDPMPipeline
class Own(DDPMPipeline):
    def __call__(self, invert=False, **kwargs):
        output = super().__call__(**kwargs)
        output.images = 1 - output.images if invert else output.images
        return output
"""
COMPONENT = "from diffusers import UNet2DModel\nclass OwnUNet(UNet2DModel): pass\n"


@pytest.mark.parametrize(
    ("file", "code", "index"),
    [
        ("own_named.py", SUBCLASS, {"_class_name": ["own_named", "Own"]}),
        ("pipeline.py", SUBCLASS, {"_class_name": "Own"}),
        ("unet/own_unet.py", COMPONENT, {"unet": ["own_unet", "OwnUNet"]}),
    ],
    ids=["named module", "pipeline.py", "component"],
)
def test_code_runs_only_with_trust_remote_code(file, code, index, own_model, folder, cli, tmp_path):
    path = own_model(file, code, **index)
    command = ["generate", "--model-path", path, "--num-inference-steps", 3, "--seed", 2, "--device", "cpu"]
    assert "--trust-remote-code" in error_line(cli(*command))
    assert "--trust-remote-code" in error_line(cli(*command, "--trust-remote-code", "false"))
    with pytest.raises(ModelError, match="trust-remote-code"):
        Engine.from_pretrained(path)
    assert not (tmp_path / "ran").exists()

    assert cli(*command, "--trust-remote-code", "--output-file-path", "own.png").status == 0
    assert (tmp_path / "ran").exists()
    assert same([Image.open("own.png")], stock(stock_pipeline(folder("ddpm")), 2, num_inference_steps=3))

    (tmp_path / "ran").unlink()
    assert "--trust-remote-code" in error_line(cli("generate", "--config", "own.png"))
    assert not (tmp_path / "ran").exists()


def test_arguments_of_a_subclass_and_of_its_base(own_model):
    path = own_model("own_args.py", SUBCLASS, _class_name=["own_args", "Own"])
    with Engine.from_pretrained(path, trust_remote_code=True, device="cpu") as engine:
        plain, inverted = (
            engine.generate(seed=0, num_inference_steps=2, diffusers_kwargs={"invert": invert})
            for invert in (False, True)
        )
    assert abs(arrays(plain)[0].astype(int) + arrays(inverted)[0] - 255).max() <= 1


def test_what_a_pipeline_sets_on_its_denoiser_holds_for_that_job_alone(own_model, folder):
    code = SUBCLASS.replace(
        "        output = super",
        "        self.unet.register_to_config(center_input_sample=invert)\n        output = super",
    )
    path = own_model("own_sets.py", code, _class_name=["own_sets", "Own"])
    with Engine.from_pretrained(path, trust_remote_code=True, device="cpu") as engine:
        jobs = [engine.submit(seed=0, num_inference_steps=9, diffusers_kwargs={"invert": on}) for on in (True, False)]
        centred, plain = (arrays(job.result())[0] for job in jobs)
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder("ddpm"))
    assert same([plain], stock(pipe, 0, num_inference_steps=9))
    pipe.unet.register_to_config(center_input_sample=True)
    assert abs(centred.astype(int) + stock(pipe, 0, num_inference_steps=9)[0] - 255).max() <= 1


def test_a_pipeline_with_its_own_loop_modes_and_randomness(own_model):
    path = own_model("own_loop.py", OWN_LOOP, _class_name=["own_loop", "Own"])
    requests = [dict(seed=i, num_inference_steps=20 + i, diffusers_kwargs={"low": i == 1}) for i in range(4)]
    with Engine.from_pretrained(path, trust_remote_code=True, device="cpu") as engine:
        alone = [arrays(engine.generate(**request)) for request in requests]
        jobs = [engine.submit(**request) for request in requests]
        assert all(close(arrays(job.result()), solo) for job, solo in zip(jobs, alone, strict=True))
        assert not same(alone[0], arrays(engine.generate(**requests[0] | dict(seed=9))))
        with pytest.warns(ImpastoWarning, match="ran in full"):
            assert same(arrays(engine.generate(speedup=2, **requests[0])), alone[0])


def test_revision_pins_the_weights(folder, tmp_path):
    repo = tmp_path / "cache/models--someone--model"
    (repo / "refs").mkdir(parents=True)
    for ref, commit, family in (("main", "a" * 40, "ddpm"), ("v1", "b" * 40, "ddpm-variance")):
        (repo / "refs" / ref).write_text(commit)
        shutil.copytree(folder(family), repo / "snapshots" / commit)
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    flags = "--model-path someone/model --revision v1 --num-inference-steps 2 --seed 0 --device cpu"
    command = [sys.executable, "-m", "impasto", "generate", *flags.split(), "--output-file-path", tmp_path / "v1.png"]
    subprocess.run(command, env=environment, check=True)
    assert same(
        [Image.open(tmp_path / "v1.png")], stock(stock_pipeline(folder("ddpm-variance")), 0, num_inference_steps=2)
    )


def test_text_for_a_number_is_refused_unless_the_argument_declares_text(own_model):
    code = OWN_LOOP.replace("low=False", "low=False, level: int | str = 1").replace(
        "x = torch.randn", "assert level == 'auto'; x = torch.randn"
    )
    with Engine.from_pretrained(
        own_model("own_text.py", code, _class_name=["own_text", "Own"]), trust_remote_code=True
    ) as engine:
        assert engine.generate(diffusers_kwargs={"level": "auto"}).images
        with pytest.raises(RequestError, match="low should be true or false, not 'no'"):
            engine.submit(diffusers_kwargs={"level": "auto", "low": "no"})
