"""The flags, config keys and environment variables of SGLang Diffusion and vLLM-Omni, as tables of rules."""
