"""Text to speech with Piper. Piper is under the GPL, so it comes only with the speech extra."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from impasto.errors import ModelError, RequestError, one_line
from impasto.graph.builtin.audio import Samples
from impasto.graph.builtin.voice.sentences import strip_markdown
from impasto.utils.extras import install_hint

_REPOSITORY = "rhasspy/piper-voices"
_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(x_low|low|medium|high)")


def voice_name(source: str) -> str:
    return Path(source).name.removesuffix(".onnx")


class Voice:
    """A loaded Piper voice, from a name such as en_US-ljspeech-medium or an .onnx file with its .onnx.json."""

    def __init__(self, source: str, threads: int) -> None:
        if remedy := install_hint("speech"):
            raise ModelError(f"Piper is not installed, as it is in the speech extra; {remedy}")
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
        import onnxruntime
        import piper

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other stages need the cores
        try:
            weights, settings = voice_files(source)
            config = piper.PiperConfig.from_dict(json.loads(settings.read_bytes()))
            session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            remedy = f"give a name from {_REPOSITORY}, or an .onnx file with its .onnx.json"
            raise ModelError(f"cannot load the voice {source} ({one_line(error)}); {remedy}") from error
        self._voice = piper.PiperVoice(session, config)
        self.rate: int = config.sample_rate
        self._language: str = config.espeak_voice.split("-")[0]
        list(self.synthesize("Ready."))  # warm-up

    def validate_language(self, language: str) -> None:
        if re.split("[-_]", language.lower())[0] != self._language:
            raise RequestError(f"this voice speaks {self._language}, not {language}; choose another voice", "language")

    def synthesize(self, text: str, speed: float = 1.0) -> Iterator[Samples]:
        from piper import SynthesisConfig

        text = strip_markdown(text)
        if any(character.isalnum() for character in text):
            config = SynthesisConfig(length_scale=self._voice.config.length_scale / speed)
            for chunk in self._voice.synthesize(text, config):
                yield chunk.audio_float_array


def voice_files(source: str) -> tuple[Path, Path]:
    if not (name := _NAME.fullmatch(source)):
        weights = Path(source).expanduser()
        return weights, weights.with_name(f"{weights.name}.json")
    from huggingface_hub import hf_hub_download

    locale, language, speaker, quality = name.groups()
    stem = f"{language}/{locale}/{speaker}/{quality}/{source}.onnx"
    return Path(hf_hub_download(_REPOSITORY, stem)), Path(hf_hub_download(_REPOSITORY, f"{stem}.json"))
