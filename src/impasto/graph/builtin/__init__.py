"""The registry of built-in graphs. A graph's module is imported only when that graph is requested."""

BUILTINS = {
    "diffusion": "impasto.graph.builtin.diffusion.config.DiffusionConfig",
    "voice": "impasto.graph.builtin.voice.config.VoiceConfig",
    "qwen-omni": "impasto.graph.builtin.qwen_omni.config.QwenOmniConfig",
}
# The graph that a checkpoint selects, by an architecture or model type in its config.json.
ARCHITECTURES = {"Qwen3OmniMoeForConditionalGeneration": "qwen-omni", "qwen3_omni_moe": "qwen-omni"}
