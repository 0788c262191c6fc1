"""Model folders that bring their own pipeline code."""

import json
import shutil
import textwrap

import pytest

MARK = "import pathlib; pathlib.Path({!r}).touch()\n"
OWN_LOOP = """
import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
class Own(DiffusionPipeline):
    def __init__(self, unet, scheduler):
        self.register_modules(unet=unet, scheduler=scheduler)
    @torch.inference_mode()
    def __call__(self, num_inference_steps=6, low=False):
        x = torch.randn(1, 3, 16, 16)
        with torch.autocast("cpu", enabled=low):
            for t in range(num_inference_steps):
                x = x - 0.1 * self.unet(x, t).sample
        return ImagePipelineOutput(images=self.numpy_to_pil(x.sigmoid().permute(0, 2, 3, 1).numpy()))
"""


@pytest.fixture
def own_model(folder, tmp_path):
    """A function that copies a tiny model and adds a Python file, which creates `tmp_path / "ran"` when imported."""

    def make(file, code, **index):
        path = shutil.copytree(folder("ddpm"), tmp_path / "model")
        (path / file).write_text(MARK.format(str(tmp_path / "ran")) + textwrap.dedent(code))
        saved = json.loads((path / "model_index.json").read_text())
        (path / "model_index.json").write_text(json.dumps(saved | index))
        return path

    return make
