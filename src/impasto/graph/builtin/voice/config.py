"""The voice graph's options and stages."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from impasto.errors import RequestError
from impasto.graph.builtin import ends
from impasto.graph.builtin.conversation import DEFAULT_VOICE
from impasto.graph.builtin.voice.piper import voice_name
from impasto.graph.config.fields import Names
from impasto.graph.config.graph_config import GraphConfig, Text
from impasto.options import Precision
from impasto.utils.schema import Int

_STAGES = "impasto.graph.builtin.voice.stages"


class VoiceConfig(GraphConfig):
    """A graph that transcribes with Whisper, replies with a chat model, and speaks with Piper."""

    roles: ClassVar[Mapping[str, str]] = {name: name for name in ("listen", "chat", "speak")}
    core_weights: ClassVar[Mapping[str, float]] = {"chat": 2}

    model_path: Text | None = Field("HuggingFaceTB/SmolLM2-135M-Instruct", description="the chat model")
    speech_to_text: Text = Field("openai/whisper-tiny", description="a Whisper model")
    text_to_speech: Names = Field(["en_US-ljspeech-medium"], min_length=1, description="Piper voices, default first")
    precision: Precision | None = Field(None, description="of the chat and Whisper models")
    max_seq_len: Int | None = Field(None, ge=2, description="tokens in a conversation, with its reply")

    def build(self) -> dict[str, object]:
        voices = [DEFAULT_VOICE, *map(voice_name, self.text_to_speech)]
        if len(set(voices)) < len(voices):
            raise RequestError(f"the voices would be {', '.join(voices)}; give each its own name", "text_to_speech")
        stages = [
            ends.intake_stage(f"{_STAGES}.intake", {"voices": voices}, ["listen", "chat", "speak"], process="chat"),
            {
                "name": "listen",
                "factory": f"{_STAGES}.listen",
                "factory_args": {"model": self.speech_to_text, "precision": self.precision},
                "next": ["chat", "reply"],
                "route_fn": f"{_STAGES}.after_listening",
            },
            {
                "name": "chat",
                "factory": f"{_STAGES}.chat",
                "factory_args": {"precision": self.precision},
                "runtime": {"max_seq_len": self.max_seq_len},
                "runtime_arg_map": {"max_seq_len": "max_seq_len"},
                "next": "reply",
                "stream_to": ["reply", "speak"],
                "relay": ends.RUN_AHEAD_RELAY,
            },
            {
                "name": "speak",
                "factory": f"{_STAGES}.speak",
                "factory_args": {"voices": self.text_to_speech},
                "next": "reply",
                "can_accept_stream_before_payload": True,
            },
            ends.reply_stage(["listen", "chat", "speak"], process="chat"),
        ]
        media = ["text", "audio"]
        capabilities = {"tasks": ["chat", "speech", "transcribe"], "inputs": media, "outputs": media, "voices": voices}
        return {"name": "voice", "stages": stages, "capabilities": capabilities}
