"""Default settings for checkpoints, such as distilled ones, for which their pipeline's defaults are wrong."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from impasto.models import demo

_UNDISTILLED = r"\b(de|un) (turbo|distill)|(de|un)(turbo|distill)"
_STATED_STEPS = r"\b([1-8]) ?steps?\b"
_TRAILING = {"timestep_spacing": "trailing"}  # otherwise a few-step schedule starts far below the initial noise


@dataclass(frozen=True)
class Preset:
    """Default request values for a checkpoint. `source` tells the user why they were chosen, and holds no path."""

    source: str = ""
    values: Mapping[str, Any] = field(default_factory=dict)
    sigmas: Sequence[float] = ()  # the schedule that it was distilled for, which is run with no shift
    scheduler_config: Mapping[str, Any] = field(default_factory=dict)  # for schedulers that have these settings
    pipeline_config: Mapping[str, object] = field(default_factory=dict)  # in place of what the base model's index says


@dataclass(frozen=True)
class Distilled:
    """A family's few-step checkpoint: its settings, and how to tell it from the family's other checkpoints."""

    pipeline: str  # a regex that is matched against the start of the pipeline's class name
    label: str
    name: str | None  # a pattern for the words of its name. If None, the name must state a number of steps
    steps: int | None
    no_cfg: Mapping[str, object]  # the request values that turn CFG off in this pipeline
    values: Mapping[str, object] = field(default_factory=dict)
    sigmas: Sequence[float] = ()
    scheduler_config: Mapping[str, object] = field(default_factory=dict)
    undistilled: str = "base"  # the word in the name of the checkpoint that it was distilled from
    flag: str | None = None  # the key of model_index.json that marks it as distilled
    transformer: Mapping[str, object] = field(default_factory=dict)  # config values that only this checkpoint has
    counts_last_sigma: bool = False  # the pipeline takes one step fewer than it is asked for

    def is_distilled_name(self, words: str) -> bool:
        return bool(self.name and _contains(self.name, words))

    def says_distilled(self, words: str) -> bool:
        by_name = self.is_distilled_name(words) and not self.is_undistilled_name(words)
        return by_name or re.search(_STATED_STEPS, words) is not None

    def is_undistilled_name(self, words: str) -> bool:
        return _contains(self.undistilled, words) or re.search(_UNDISTILLED, words) is not None


_OFF_AT_0, _OFF_AT_1 = {"guidance_scale": 0.0}, {"guidance_scale": 1.0}
_LTX2_NO_CFG = {
    "guidance_scale": 1.0,
    "guidance_rescale": 0.0,
    "diffusers_kwargs": {
        **dict.fromkeys(("modality_scale", "audio_modality_scale", "audio_guidance_scale"), 1.0),
        **dict.fromkeys(("stg_scale", "audio_stg_scale", "audio_guidance_rescale"), 0.0),
    },
}

# The first row for the pipeline is used. The values are those of diffusers' examples and ComfyUI's templates.
DISTILLED = (
    Distilled("ZImage", "Z-Image-Turbo", "turbo", 8, _OFF_AT_0),
    Distilled("Krea2Pipeline", "Krea 2 Turbo", "turbo", 8, _OFF_AT_0, undistilled="raw|base", flag="is_distilled"),
    Distilled("ErnieImage", "ERNIE-Image-Turbo", "turbo", 8, _OFF_AT_1),
    Distilled(
        "Flux2Klein",
        "distilled FLUX.2-klein",
        r"flux 2 klein \d+ b|distilled",  # a fine-tune of either checkpoint has klein in its name
        4,
        _OFF_AT_1,
        flag="is_distilled",
    ),
    Distilled(
        r"Flux(?!\d)",
        "FLUX.1-schnell",
        "schnell",
        4,
        {},
        values={"max_sequence_length": 256},
        undistilled="dev|base",
        transformer={"guidance_embeds": False, "num_layers": 19, "num_single_layers": 38},
    ),
    Distilled(
        "StableDiffusionXL",
        "SDXL-Turbo",
        "sd xl turbo",  # third-party "XL Turbo" models need CFG, and a larger size
        4,
        _OFF_AT_0,
        values={"height": 512, "width": 512},
        scheduler_config=_TRAILING,
    ),
    Distilled("StableDiffusion3", "SD3.5 Large Turbo", "large turbo", 4, _OFF_AT_0),
    Distilled("StableDiffusion", "SD-Turbo", "sd turbo", 4, _OFF_AT_0, scheduler_config=_TRAILING),
    Distilled(
        "QwenImage21",
        "Qwen-Image 2.1 Turbo",
        "turbo",
        8,
        {},
        sigmas=(1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568),
    ),
    Distilled(
        "LTX2",
        "distilled LTX-2",
        "distilled",
        8,
        _LTX2_NO_CFG,
        sigmas=(1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875),
        undistilled="dev|base",
    ),
    Distilled("QwenImage", "", None, None, {"true_cfg_scale": 1.0, "guidance_scale": 1.0}),
    Distilled(
        "HunyuanVideo15",
        "step-distilled HunyuanVideo 1.5",
        "step distill(ed)?",
        12,
        _OFF_AT_1,
        transformer={"use_meanflow": True},
    ),
    Distilled("Wan", "", None, None, _OFF_AT_1),
    Distilled("MiniMaxH3Modular", "", None, None, {}, counts_last_sigma=True),
)


def preset_for(
    pipeline: str, index: Mapping[str, Any], transformer: Mapping[str, object], base: str | None, files: Sequence[str]
) -> Preset:
    """Choose a checkpoint's preset. The names of `files`, which replace the denoiser, outrank `base` and its index.

    `base` is None if it was guessed from a file's tensors, which are the same for distilled weights.
    """
    if base == demo.NAME:
        return Preset(demo.SOURCE, demo.DEFAULTS)
    usual = _architecture_preset(pipeline, index)
    if (row := _row_for(pipeline)) is None:
        return usual
    evidence, words = _evidence(row, index, transformer, base, files)
    overruled = row.flag and bool(evidence) != bool(index.get(row.flag))
    config = {row.flag: bool(evidence)} if row.flag and overruled else {}
    if not evidence:
        return replace(usual, pipeline_config=config)
    stated = re.search(_STATED_STEPS, words)
    steps = int(stated[1]) + row.counts_last_sigma if stated else row.steps
    values = {**usual.values, **row.no_cfg, "num_inference_steps": steps}
    if stated and not row.is_distilled_name(words):
        return Preset(f"a {stated[1]}-step model, by {evidence}", values, (), row.scheduler_config, config)
    sigmas = row.sigmas if len(row.sigmas) == steps and not index.get("sample_sigmas") else ()
    own = usual.values if index.get("sample_sigmas") else {}
    return Preset(f"{row.label}, by {evidence}", {**values, **row.values, **own}, sigmas, row.scheduler_config, config)


def few_step_values(pipeline: str, file: str) -> dict[str, Any]:
    """Return the steps and CFG values for a file whose name states a number of steps, and {} for any other."""
    if (stated := re.search(_STATED_STEPS, _words(PurePath(file).stem))) is None:
        return {}
    row = _row_for(pipeline)
    guidance = {key: value for key, value in row.no_cfg.items() if key != "diffusers_kwargs"} if row else {}
    return {"num_inference_steps": int(stated[1]) + bool(row and row.counts_last_sigma), **guidance}


def _row_for(pipeline: str) -> Distilled | None:
    return next((row for row in DISTILLED if re.match(row.pipeline, pipeline)), None)


def _architecture_preset(pipeline: str, index: Mapping[str, Any]) -> Preset:
    if sigmas := index.get("sample_sigmas"):
        return Preset("the schedule in the model's index", {"num_inference_steps": len(sigmas)})
    if pipeline.startswith("Wan") and index.get("expand_timesteps"):
        return Preset("Wan 2.2 TI2V-5B, by its index", {"height": 704, "width": 1280})
    if pipeline == "MiniMaxH3ModularPipeline":  # its workflow for references has no default of its own
        return Preset("MiniMax-H3, by its pipeline", {"num_frames": 124})
    if re.match("QwenImage(?!21|.*Modular)", pipeline):  # with no negative prompt it drops its default guidance
        return Preset("Qwen-Image, by its pipeline", {"negative_prompt": " "})
    return Preset()


def _evidence(
    row: Distilled,
    index: Mapping[str, object],
    transformer: Mapping[str, object],
    base: str | None,
    files: Sequence[str],
) -> tuple[str | None, str]:
    """Return what shows that the weights are distilled, if anything does, and the words of the name that shows it."""
    names = [_words(PurePath(file).stem) for file in files]
    if words := next(filter(row.says_distilled, names), None):
        return "its file's name", words
    if any(map(row.is_undistilled_name, names)):
        return None, ""
    if row.flag and row.flag in index:
        return "its index" if index[row.flag] else None, ""
    words = _words(_last_name(base)) if base else ""
    if row.says_distilled(words):
        return "its name", words
    matches = row.transformer and all(transformer.get(key) == value for key, value in row.transformer.items())
    return "its config" if matches and not row.is_undistilled_name(words) else None, ""


def _last_name(model: str) -> str:
    """Return the last part of a model's name. In the hub's cache, that lies two folders above the snapshot."""
    path = PurePath(os.path.abspath(os.path.expanduser(model)))
    return path.parents[1].name if path.parent.name == "snapshots" else path.name


def _contains(pattern: str, words: str) -> bool:
    """Whether a name has these words. Only the separator after them is required, as in `zimageturbo_v1`."""
    return re.search(rf"({pattern.replace(' ', ' ?')})(?![a-z])", words) is not None


def _words(name: str) -> str:
    """Split a name into words: `zImageTurbo_v1` becomes `z image turbo v1`."""
    return re.sub(r"[\W_]+|(?<=[a-z\d])(?=[A-Z])", " ", name).lower()
