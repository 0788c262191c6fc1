"""Tells from a pipeline's error which input it lacked.

Many pipelines declare `image=None` and yet need one. Their signatures do not show it, and their errors seldom name it,
so the traceback is read: the statement that failed must have used a variable that is None.
"""

import ast
import linecache
import re
import traceback
from collections.abc import Collection, Mapping, Sequence
from types import FrameType

from impasto.errors import RequestError, one_line
from impasto.models.sampling.checks import lack_of
from impasto.models.sampling.media_arguments import media_arguments
from impasto.models.sampling.signature import Signature
from impasto.request import FIELDS, MEDIA_FIELDS


def missing_input(error: Exception, signature: Signature, given: Collection[str], in_loop: bool) -> RequestError | None:
    """Return the refusal of a call whose pipeline raised `error` for lack of an input, or None for another cause.

    `in_loop`, where the inputs have been prepared, only an argument that the failing statement names is blamed.
    """
    absent = [name for name, default in signature.defaults.items() if default is None and name not in given]
    media = [name for name, each in media_arguments(signature).items() if name in absent and each.kind != "tensor"]
    # Those of the media that a pipeline may start from.
    names = {name for field in MEDIA_FIELDS for name in FIELDS[field].pipeline_names if "adapter" not in name}
    main = [name for name in media if name in names]
    if not (name := _culprit(error, absent, [], []) if in_loop else _culprit(error, absent, media, main)):
        return None
    cause = f"{type(error).__name__}: {one_line(error, 200).rstrip('.')}"
    return lack_of(name, signature, f", which failed without it ({cause})")


def _culprit(error: Exception, absent: Sequence[str], media: Sequence[str], main: Sequence[str]) -> str | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    places = traceback.extract_tb(error.__traceback__)
    nones = [_nones_used(frame, place) for frame, place in zip(frames, places, strict=True)]
    text, is_raised = str(error), bool(re.match(r"(raise|assert)\b", places[-1].line or ""))
    if re.search(r"\b(missing|required|must be (provided|passed|given))\b", text, re.IGNORECASE):
        quoted: list[str] = re.findall(r"[`'\"](\w+)[`'\"]", text)
        if named := [name for name in quoted if name in media]:
            return named[0]
    if isinstance(error, UnboundLocalError):  # as after `if image is not None: latents = ...`
        return next(iter(main), None)
    if not (is_raised or "None" in text) or not nones[-1]:
        return None
    if direct := [name for name in nones[-1] if name in absent]:
        is_derived = direct[0] in ("height", "width") or direct[0].endswith("latents")  # from an input, if there is one
        return next((name for name in direct if name in media), main[0] if is_derived and main else direct[0])
    # A helper has its own name for the value, so see what the calls that led to it passed.
    passed = [name for names in reversed(nones) for name in names if name in media]
    return next(iter([name for name in passed if name in main] or passed or main), None)


def _nones_used(frame: FrameType, place: traceback.FrameSummary) -> list[str]:
    """Return the variables that are None in a frame's current expression, or in the condition of its `raise`."""
    try:
        tree = ast.parse("".join(linecache.getlines(place.filename)))
    except SyntaxError:
        return []
    start, end = (place.lineno or 0, place.colno or 0), (place.end_lineno or 0, place.end_colno or 0)
    used: list[ast.Name] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and start <= (node.lineno, node.col_offset) < end:
            used.append(node)
        elif isinstance(node, ast.If):
            raises = [each for each in (*node.body, *node.orelse) if isinstance(each, ast.Raise | ast.Assert)]
            if any(each.lineno == place.lineno for each in raises):
                used += _tested(node.test, is_true=any(each.lineno == place.lineno for each in node.body))
    names = [node.id for node in sorted(used, key=lambda node: (node.lineno, node.col_offset))]
    return [name for name in names if _is_none(frame.f_locals, name)]


def _tested(test: ast.expr, is_true: bool) -> list[ast.Name]:
    """Return a condition's variables, without those for which being None would have kept it from being true."""
    compared = (node for node in ast.walk(test) if is_true and isinstance(node, ast.Compare))
    optional = [node.left for node in compared if isinstance(node.ops[0], ast.IsNot)]
    skipped = {node.id for node in optional if isinstance(node, ast.Name)}
    return [node for node in ast.walk(test) if isinstance(node, ast.Name) and node.id not in skipped]


def _is_none(variables: Mapping[str, object], name: str) -> bool:
    value = variables.get(name, False)
    while isinstance(value, list) and value:  # pipelines wrap a single input in a list before they check it
        value = value[0]
    return value is None
