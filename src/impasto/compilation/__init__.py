"""Lossless speed-ups: autotuning, torch.compile, graph rewrites and CUDA graphs. This package needs only torch."""
