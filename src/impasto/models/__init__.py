"""Finding and loading a model, and fitting a request to its pipeline."""
