"""The forecast: skips the denoiser at some steps, and predicts its output from earlier steps."""
