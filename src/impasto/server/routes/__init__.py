"""A module for each URL prefix. Routes only translate: bodies into job specs, and outcomes into replies."""
