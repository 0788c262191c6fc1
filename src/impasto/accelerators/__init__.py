"""Skipping denoiser work: forecasts and their plans."""
