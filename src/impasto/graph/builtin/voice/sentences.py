"""Splitting streamed text into sentences that can be synthesized one at a time."""

import re
from collections.abc import Iterable, Iterator

MAX_CHARS = 240  # text with no full stop is cut before this, at a clause or else at a word
MIN_CHARS = 24  # of a first clause: enough audio to play while the rest of its sentence is synthesized

# A full stop counts only when a space follows, so that 3.14 and example.com stay whole.
_END = re.compile(r"""[.!?…]+["'\u201d\u2019)\]*_]*(?=\s)|[\u3002\uff01\uff1f]+|\n""")
_TITLE = re.compile(r"\b(Mr|Mrs|Ms|Dr|Prof|St|Mt|Gen|Rev|Sen|Capt|Lt|vs|cf|e\.g|i\.e|approx|[A-HJ-Z])\.$")
_ABBREVIATION = re.compile(
    r"\b(etc|Inc|Ltd|Co|Corp|Jr|Sr|No|Fig|Vol|Jan|Feb|Aug|Sept?|Oct|Nov|Dec|ft|lbs?|oz|[a-z]\.[a-z]|[A-Z]\.[A-Z])\.$"
)
_LIST_NUMBER = re.compile(r"\s*\d+\.")
_CLAUSE = re.compile(r"[,;:\u2014](?=\s)|[\u3001\uff0c]")
_PAUSE = re.compile(rf"{_CLAUSE.pattern}|(?= (?:that|which|who|where|because|but|and|or|with) )")
_MARKUP = re.compile(r"[*#`_]{2,}|[#`\[\]]|\*(?=\S)|(?<=\S)\*|^\s*[-*]\s")


def sentences(deltas: Iterable[str], early: bool = False) -> Iterator[str]:
    """Yield sentences that concatenate to the text, each as soon as its end is certain.

    With `early`, the first may end at a clause, which shortens the time to first audio.
    """
    text = ""
    for delta in deltas:
        text += delta
        while ends := [end for end in (_first_end(text), early and _first_clause(text)) if end]:
            yield text[: min(ends)]
            text, early = text[min(ends) :], False
    if text:
        yield text


def strip_markdown(text: str) -> str:
    """Remove the Markdown symbols that a voice would read aloud."""
    return _MARKUP.sub(" ", text.replace("\0", " ")).strip()


def _first_clause(text: str) -> int:
    match = _PAUSE.search(text, MIN_CHARS)
    return match.end() if match else 0


def _first_end(text: str) -> int:
    for match in _END.finditer(text, 0, MAX_CHARS):
        before, after = text[: match.end()], text[match.end() :].lstrip()
        if not before.strip() or _LIST_NUMBER.fullmatch(before):
            continue
        if _ABBREVIATION.search(before):  # ends a sentence only before a capital
            if after[:1].isupper() and not re.search(r"[A-Z]\.[A-Z]\.$", before):
                return match.end()
        elif not _TITLE.search(before):
            return match.end()
    if len(text) <= MAX_CHARS:
        return 0
    clauses = [match.end() for match in _CLAUSE.finditer(text, MAX_CHARS // 4, MAX_CHARS)]
    return clauses[-1] if clauses else text.rfind(" ", 1, MAX_CHARS) + 1 or MAX_CHARS
