"""Executors run denoiser calls: on this process's device, or spread over several ranks."""
