"""The diffusion graph: any diffusers model as three stages, for text encoding, denoising and decoding."""
