"""The qwen-omni graph: the thinker, talker and code2wav of Qwen3-Omni as streaming stages."""
