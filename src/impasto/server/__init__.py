"""`impasto serve`: an HTTP process that never imports torch, and a worker process that holds the model."""
