"""Builds batches from the denoiser calls of different runs."""
