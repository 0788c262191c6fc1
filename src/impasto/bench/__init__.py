"""`impasto bench`, which measures a model against stock diffusers, or a server under load."""
