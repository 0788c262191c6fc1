"""SubRip and WebVTT. A cue's words stay words: they cannot end the cue, start another, or be read as markup."""

import html
import re

from impasto.server.chat_protocol import Segment

_JOINER = "\u2060"  # SubRip has no escapes, but this character is not drawn


def srt(segments: list[Segment]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[<{\\&]|--(?=>)", rf"\g<0>{_JOINER}", text)

    return "".join(f"{n}\n{times}\n{plain(text)}\n\n" for n, (times, text) in enumerate(_cues(segments, ","), 1))


def vtt(segments: list[Segment]) -> str:
    cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(segments, "."))
    return "WEBVTT\n\n" + "".join(cues)


def _cues(segments: list[Segment], mark: str) -> list[tuple[str, str]]:
    lines = ((segment, " ".join(segment.text.split())) for segment in segments)
    return [(f"{_clock(part.start, mark)} --> {_clock(part.end, mark)}", text) for part, text in lines if text]


def _clock(seconds: float, mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"
