"""The engine on several ranks. Rank 0 runs the pipeline, and deals each denoiser call out to the others."""
