"""The qwen-omni graph's options and stages."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from impasto.errors import RequestError
from impasto.graph.builtin import ends
from impasto.graph.builtin.conversation import DEFAULT_VOICE
from impasto.graph.config.graph_config import GraphConfig
from impasto.graph.config.load import read_model_config
from impasto.options import Precision
from impasto.utils.schema import Int

_STAGES = "impasto.graph.builtin.qwen_omni.stages"


class QwenOmniConfig(GraphConfig):
    """A graph that runs a Qwen3-Omni checkpoint, with the speech stages only if it has a talker."""

    architecture: ClassVar[str | None] = "Qwen3OmniMoeForConditionalGeneration"
    architecture_aliases: ClassVar[tuple[str, ...]] = ("qwen3_omni_moe",)
    roles: ClassVar[Mapping[str, str]] = {name: name for name in ("thinker", "talker", "code2wav")}
    core_weights: ClassVar[Mapping[str, float]] = {"thinker": 2}

    precision: Precision | None = Field(None, description="of all three models")
    max_seq_len: Int | None = Field(None, ge=2, description="tokens in a conversation, with its reply")

    def build(self) -> dict[str, object]:
        voices = self._voices()
        thinker = self._stage(
            "thinker",
            next="reply",
            stream_to=["reply", "talker"] if voices else ["reply"],
            relay=ends.RUN_AHEAD_RELAY,
            runtime={"max_seq_len": self.max_seq_len},
            runtime_arg_map={"max_seq_len": "max_seq_len"},
        )
        streamed = {"can_accept_stream_before_payload": True}
        speech = [
            self._stage("talker", next="code2wav", stream_to="code2wav", relay={"credits": 64}, **streamed),
            self._stage("code2wav", next="reply", **streamed),
        ]
        first, last = (["thinker", "talker"], ["thinker", "code2wav"]) if voices else (["thinker"], ["thinker"])
        stages = [
            ends.intake_stage(f"{_STAGES}.intake", {"voices": voices}, first, process="thinker"),
            thinker,
            *(speech if voices else ()),
            ends.reply_stage(last, process="thinker"),
        ]
        inputs, outputs = ["text", "image", "audio"], ["text", "audio"] if voices else ["text"]
        capabilities = {"tasks": ["chat"], "inputs": inputs, "outputs": outputs, "voices": voices}
        return {"stages": stages, "capabilities": capabilities}

    def _stage(self, name: str, **fields: object) -> dict[str, object]:
        return {"name": name, "factory": f"{_STAGES}.{name}", "factory_args": {"precision": self.precision}, **fields}

    def _voices(self) -> list[str]:
        """Return the checkpoint's voices, or none if it has no talker."""
        if not self.model_path:
            raise RequestError("is required; give a Qwen3-Omni checkpoint's folder or hub id", "model_path")
        settings = read_model_config(self.model_path)
        if settings.get("model_type") not in self.architecture_aliases:
            raise RequestError(f"{self.model_path} is not a Qwen3-Omni checkpoint; give one", "model_path")
        speakers = (settings.get("talker_config") or {}).get("speaker_id")
        return [DEFAULT_VOICE, *speakers] if speakers and settings.get("enable_audio_output", True) else []
