"""Any diffusers model in three processes: text encoding, denoising and decoding."""
