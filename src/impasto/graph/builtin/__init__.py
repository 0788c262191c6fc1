"""The built-in graphs. A row's module is imported only when that graph is asked for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Builtin:
    config_cls: str  # the import path of its GraphConfig subclass
    architectures: tuple[str, ...] = ()  # of the checkpoints that pick it, aliases included


BUILTINS: dict[str, Builtin] = {
    "diffusion": Builtin("impasto.graph.builtin.diffusion.config.DiffusionConfig"),
    "voice": Builtin("impasto.graph.builtin.voice.config.VoiceConfig"),
    "qwen-omni": Builtin(
        "impasto.graph.builtin.qwen_omni.config.QwenOmniConfig",
        ("Qwen3OmniMoeForConditionalGeneration", "qwen3_omni_moe"),
    ),
}
