"""The registry of built-in graphs. A graph's module is imported only when that graph is requested."""

from typing import NamedTuple


class Builtin(NamedTuple):
    """A built-in graph's config class, and the checkpoints that select it."""

    config_cls: str  # the import path of its GraphConfig subclass
    architectures: tuple[str, ...] = ()  # as in a checkpoint's config.json, aliases included


BUILTINS: dict[str, Builtin] = {
    "diffusion": Builtin("impasto.graph.builtin.diffusion.config.DiffusionConfig"),
    "voice": Builtin("impasto.graph.builtin.voice.config.VoiceConfig"),
    "qwen-omni": Builtin(
        "impasto.graph.builtin.qwen_omni.config.QwenOmniConfig",
        ("Qwen3OmniMoeForConditionalGeneration", "qwen3_omni_moe"),
    ),
}
