"""Which of a pipeline's arguments are known, by their names, to hold text. The HTTP process reads this too."""

import re

_TEXT = re.compile(
    r"prompt|(?<!con)text|lyrics|caption|instruction|language|transcription|phrases"
    r"|(mode|type|method|category)$"
    r"|^(action|audio_codes|domain_name|keyscale|timesignature|track_name|complete_track_classes|view_point)$"
)
# As in text_images and prompt_embeds. Those that end in _kwargs are passed on to a library, which may take a path.
_FILE = re.compile(r"image|video|audio|mask|frame|wav|speech|latent|embed|kwargs")


def is_text_argument(name: str) -> bool:
    """Return whether the last word of a name that says what it holds is one for text, as in video_prompt."""
    text = max((found.end() for found in _TEXT.finditer(name)), default=0)
    return bool(text) and not _FILE.search(name, text)
