"""Tiny decoders: small networks of the TAESD and TAEHV kinds, which take the place of a VAE's decoder."""
