"""The block cache: skips the middle transformer blocks of a denoiser call, and reuses their earlier residual."""
