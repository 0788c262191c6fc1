"""`impasto check`: each device feature, tried on the bundled model against stock diffusers."""
