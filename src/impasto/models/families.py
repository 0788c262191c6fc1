"""The facts about model families that cannot be found by inspecting a pipeline. A model needs no entry to run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from impasto.media.formats import OutputKind
from impasto.options import Precision

FloatRange = Literal["0 to 1", "-1 to 1", "linear HDR"]


@dataclass(frozen=True)
class SequencePlan:
    """How sequence parallelism splits a denoiser's tokens across ranks, where diffusers' own plan is wrong."""

    arguments: Mapping[str, int | None]  # split along axis 1, if they have this many axes
    rotations: tuple[str, ...]  # the RoPE modules, which return cosines and sines for each token
    attention: tuple[str, ...]  # the attention layers whose keys are the split tokens
    gathered: str = "proj_out"  # the layer whose output is gathered from all ranks


@dataclass(frozen=True)
class Family:
    """What is special about the pipelines whose class names start with `prefix`."""

    prefix: str
    flag: str | None = None  # a key of model_index.json that must be true
    fps: float = 24  # the rate it was trained at, for pipelines that take none
    vae_precision: Precision | None = None
    takes_bf16: bool = True  # False if it passes its output to NumPy uncast. Such models are small, and run in fp32
    block_cache: Mapping[str, object] = field(default_factory=dict)  # overrides of the block cache's defaults
    second_block_cache: Mapping[str, object] = field(default_factory=dict)  # the same for the second transformer
    one_stack: bool = False  # whether cache-dit's settings count all lists of blocks as one
    own_weights: str | None = None  # a task, as class names spell it, whose weights suit no other task's pipeline
    size_step: int = 1  # height and width are multiples of this
    edit_step: int = 1  # other sizes are rounded or fail, so a size that follows an input is a multiple of this
    swaps_sides: bool = False  # its image-to-image pipeline mixes up height and width, so it is right only for squares
    frame_step: int = 1  # the frame count is a multiple of this, plus 1
    min_steps: int = 1
    batches_embeddings: bool = False  # it concatenates the positive and negative, so their shapes must agree
    takes_only_sigmas: bool = False  # its `timesteps` argument fails
    has_second_stage: bool = False
    timestep_per_token: bool = False  # each token has its own timestep, which multiplies the activations
    sequence_plan: SequencePlan | None = None
    kind: OutputKind | None = None  # what it makes, if its output's fields say otherwise
    floats: FloatRange | None = None  # what its output holds, if that is more than 8 bits a channel can


_SECOND_EXPERT = {"max_warmup_steps": 2, "max_cached_steps": 20}
_LTX2 = Family(
    "LTX2",
    size_step=32,
    frame_step=8,
    min_steps=2,
    batches_embeddings=True,
    takes_only_sigmas=True,
    has_second_stage=True,
    sequence_plan=SequencePlan(
        {"hidden_states": 3, "timestep": 2, "video_keyframes_mask": None},
        rotations=("rope", "cross_attn_rope"),
        attention=("attn1", "video_to_audio_attn"),
    ),
)


# The first match wins.
FAMILIES = (
    Family("Wan", flag="expand_timesteps", fps=24, vae_precision="fp32", timestep_per_token=True),
    Family("Wan", fps=16, vae_precision="fp32", own_weights="ImageToVideo", second_block_cache=_SECOND_EXPERT),
    Family("Flux2Klein", block_cache={"Fn_compute_blocks": 2}),
    Family("Flux2"),
    Family("Flux3"),
    Family("Flux", one_stack=True),
    Family("Allegro", fps=15, vae_precision="fp32"),
    Family("AnimateDiff", fps=8),
    Family("CogVideoX", fps=8, own_weights="ImageToVideo"),
    Family("Helios", edit_step=64),
    Family("HunyuanVideo15", own_weights="ImageToVideo"),
    Family("Kandinsky5", edit_step=128),
    Family("Kandinsky3", edit_step=64),
    Family("Kandinsky", own_weights="Inpaint", edit_step=64, swaps_sides=True),
    replace(_LTX2, prefix="LTX2HDR", floats="linear HDR"),
    _LTX2,
    Family("LTX", size_step=32, frame_step=8, min_steps=2, batches_embeddings=True),
    Family("Latte", fps=8),
    Family("MarigoldNormals", floats="-1 to 1"),
    Family("Marigold", floats="0 to 1"),
    Family("MiniMaxH3Modular", size_step=32, min_steps=2),
    Family("Mochi", fps=30),
    Family("ShapE", kind="video"),  # views from around a 3D object
    *(Family(prefix, takes_bf16=False) for prefix in ("ConsistencyModel", "DDIM", "DDPM", "LDM", "PNDM")),
    Family(""),
)


def family_of(class_name: str, index: Mapping[str, object]) -> Family:
    return next(f for f in FAMILIES if class_name.startswith(f.prefix) and (f.flag is None or index.get(f.flag)))
