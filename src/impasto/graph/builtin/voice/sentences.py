"""Cutting text into pieces that can be spoken alone, as it is being written."""

import re
from collections.abc import Iterable, Iterator

MAX_CHARS = 240  # a piece with no full stop is cut before this, at a clause or else at a word
MIN_CHARS = 24  # of a first clause: enough audio to play while the rest of its sentence is made

# A full stop counts once the space after it has come, which spares 3.14 and example.com.
_END = re.compile(r"""[.!?…]+["'\u201d\u2019)\]*_]*(?=\s)|[\u3002\uff01\uff1f]+|\n""")
_TITLE = re.compile(r"\b(Mr|Mrs|Ms|Dr|Prof|St|Mt|Gen|Rev|Sen|Capt|Lt|vs|cf|e\.g|i\.e|approx|[A-HJ-Z])\.$")
_SHORT = re.compile(
    r"\b(etc|Inc|Ltd|Co|Corp|Jr|Sr|No|Fig|Vol|Jan|Feb|Aug|Sept?|Oct|Nov|Dec|ft|lbs?|oz|[a-z]\.[a-z]|[A-Z]\.[A-Z])\.$"
)
_LIST_NUMBER = re.compile(r"\s*\d+\.")
_CLAUSE = re.compile(r"[,;:\u2014](?=\s)|[\u3001\uff0c]")
_PAUSE = re.compile(rf"{_CLAUSE.pattern}|(?= (?:that|which|who|where|because|but|and|or|with) )")
_MARKUP = re.compile(r"[*#`_]{2,}|[#`\[\]]|\*(?=\S)|(?<=\S)\*|^\s*[-*]\s")


def sentences(deltas: Iterable[str], early: bool = False) -> Iterator[str]:
    """Pieces that add up to the text, each given as soon as its end is certain.

    With `early`, the first piece may end at a clause, since the listener hears nothing until it is written.
    """
    text = ""
    for delta in deltas:
        text += delta
        while ends := [end for end in (_first_end(text), early and _first_clause(text)) if end]:
            yield text[: min(ends)]
            text, early = text[min(ends) :], False
    if text:
        yield text


def speakable(text: str) -> str:
    """Without the Markdown that a voice would spell out."""
    return _MARKUP.sub(" ", text.replace("\0", " ")).strip()


def _first_clause(text: str) -> int:
    match = _PAUSE.search(text, MIN_CHARS)
    return match.end() if match else 0


def _first_end(text: str) -> int:
    for match in _END.finditer(text, 0, MAX_CHARS):
        before, after = text[: match.end()], text[match.end() :].lstrip()
        if not before.strip() or _LIST_NUMBER.fullmatch(before):
            continue
        if _SHORT.search(before):  # it ends a sentence only before a capital
            if after[:1].isupper() and not re.search(r"[A-Z]\.[A-Z]\.$", before):
                return match.end()
        elif not _TITLE.search(before):
            return match.end()
    if len(text) <= MAX_CHARS:
        return 0
    clauses = [match.end() for match in _CLAUSE.finditer(text, MAX_CHARS // 4, MAX_CHARS)]
    return clauses[-1] if clauses else text.rfind(" ", 1, MAX_CHARS) + 1 or MAX_CHARS
