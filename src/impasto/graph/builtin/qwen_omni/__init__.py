"""Qwen3-Omni: its thinker, talker and code2wav as streaming stages."""
