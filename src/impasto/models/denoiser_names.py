"""Inferring from the name of a weight file or a LoRA which of a model's denoisers it is for."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePath

from impasto.models.formats.files import split_component

EXPERTS = {"high": "transformer", "low": "transformer_2"}  # as in Wan 2.2: one each for high and low noise
# A MiniMax-H3 request runs one of these: the second if it has references.
_WORKFLOWS = {"fl2va": "transformer", "ref2va": "transformer_ref"}

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NOISE = re.compile(r"(?:(?<![a-zA-Z])|(?=[HL])|(?<=\d[vV]))(?i:(high|hi|low|lo)[\W_]?noise)")
_ABBREVIATIONS = {"h": "high", "hi": "high", "hn": "high", "l": "low", "lo": "low", "ln": "low"}


def denoiser_of(file: str, others: Sequence[str], denoisers: Collection[str]) -> str:
    """Return the one of `denoisers` that `file` is for, or "" if unknown. `others` are the files given with it."""
    if set(denoisers) == set(_WORKFLOWS.values()):
        workflows = [name for word, name in _WORKFLOWS.items() if word in PurePath(file).stem.lower()]
        return workflows[0] if len(workflows) == 1 else ""
    return expert_of(file, others) if set(denoisers) == set(EXPERTS.values()) else ""


def unwanted_denoiser(files: Sequence[str], components: Collection[str]) -> str | None:
    """Return the MiniMax-H3 denoiser that need not be loaded, because all the weight files are for the other."""
    both = set(_WORKFLOWS.values())
    if not both <= set(components):
        return None
    given = {name if (name := split_component(file)[0]) in both else denoiser_of(file, (), both) for file in files}
    return next((name for name in both if given == both - {name}), None)


def expert_of(file: str, others: Sequence[str]) -> str:
    """Return the high-noise or low-noise denoiser, by the strongest clue in the path, or "" if that is ambiguous."""
    path = PurePath(file)
    words = _WORD.findall(path.stem)
    clues = (
        _NOISE.findall(path.stem),
        [word for word in words if word in ("HIGH", "LOW")],
        [word for word in words[-1:] if word.lower() in EXPERTS],
        [level for other in others if (level := _level_in_pair(path, PurePath(other)))],
        _NOISE.findall(path.parent.name),  # trainers name the folder, and number the files in it
        [path.parent.name] if path.parent.name.lower() in EXPERTS else [],
    )
    levels = set(map(_spelled_out, next(filter(None, clues), [])))
    return EXPERTS[levels.pop()] if len(levels) == 1 else ""


def may_name_an_expert(file: str) -> bool:
    """Whether the name has a word for a noise level, which may mean something else, as in low_poly."""
    return any(_spelled_out(word) in EXPERTS for word in _WORD.findall(PurePath(file).stem) if len(word) > 1)


def _level_in_pair(ours: PurePath, theirs: PurePath) -> str | None:
    """Return "high" or "low" if `ours` has that word, or its abbreviation, where `theirs` has the opposite."""
    words = [_WORD.findall(f"{path.parent.name} {path.stem}") for path in (ours, theirs)]
    for pair in zip(*words, strict=False):
        first, second = map(_spelled_out, pair)
        if {first, second} == EXPERTS.keys():
            return first
    return None


def _spelled_out(word: str) -> str:
    return _ABBREVIATIONS.get(word.lower(), word.lower())
