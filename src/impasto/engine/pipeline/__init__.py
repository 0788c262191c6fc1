"""Runs an unmodified pipeline, and pauses it at each denoiser call."""
