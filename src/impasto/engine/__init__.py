"""The engine: it validates requests, schedules their denoiser calls, and runs them in batches."""
