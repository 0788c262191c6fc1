"""The worker process, which holds the model, and the services that it can run."""
