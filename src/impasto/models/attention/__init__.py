"""The attention backends from comfy-kitchen: sparse attention (`sol_attn`) and `int8_attention`."""
