"""Estimating a model's VRAM and host memory, and offloading weights to the host so that it fits."""
