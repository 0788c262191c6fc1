"""Finding and loading a model, and mapping a request to its pipeline's arguments."""
