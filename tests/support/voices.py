"""Piper's real voice, for tests that listen to it."""

import json

from impasto.graph import load_config
from impasto.graph.builtin.voice import piper


def steady_voice(folder):
    """The default voice with no noise. Piper cannot be seeded, and Whisper mishears some of its takes."""
    weights, settings = piper.voice_files(load_config("voice").text_to_speech[0])
    values = json.loads(settings.read_bytes())
    values["inference"] |= {"noise_scale": 0, "noise_w": 0}
    (folder / settings.name).write_text(json.dumps(values))
    (folder / weights.name).symlink_to(weights)
    return str(folder / weights.name)
