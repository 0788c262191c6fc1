"""The bundled model: a 3M-parameter FluxPipeline, trained by scripts/train_scenes.py and then train_demo.py."""

from pathlib import Path
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from diffusers import FluxPipeline

NAME = "demo"
FOLDER = Path(__file__).with_name("demo-flux")
PROMPT = "a large red ring on sand"
SOURCE = "the demo"  # shown to the user as the source of its defaults
PRECISION: Final = "fp32"
DEFAULTS = {
    "height": 64,
    "width": 64,
    "max_sequence_length": 8,
    "num_inference_steps": 50,
    "true_cfg_scale": 3.0,
    "negative_prompt": "",
}


def demo_pipeline() -> "FluxPipeline":
    """Load the bundled model as an ordinary diffusers pipeline, on the CPU. Nothing is downloaded."""
    import torch
    from diffusers import FluxPipeline

    return FluxPipeline.from_pretrained(FOLDER, dtype=torch.float32)
