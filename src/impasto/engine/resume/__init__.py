"""Resuming a job: its denoiser outputs are logged, and a later attempt runs the pipeline again on those outputs."""
