"""`impasto check`, which tests each device feature on the bundled model against stock diffusers."""
