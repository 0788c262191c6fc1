"""A deterministic Piper voice, for tests that transcribe its speech."""

import json

from impasto.graph import load_config
from impasto.graph.builtin.voice import piper


def steady_voice(folder):
    """Return the default voice with its noise off. Piper cannot be seeded, and Whisper mishears some noisy samples."""
    weights, settings = piper.voice_files(load_config("voice").text_to_speech[0])
    values = json.loads(settings.read_bytes())
    values["inference"] |= {"noise_scale": 0, "noise_w": 0}
    (folder / settings.name).write_text(json.dumps(values))
    (folder / weights.name).symlink_to(weights)
    return str(folder / weights.name)
