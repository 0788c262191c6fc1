"""A router for each family of routes. They only translate: bodies into job specs, and outcomes into replies."""
