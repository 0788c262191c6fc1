"""Resolves a request for one pipeline: validates it, fills in defaults, and builds the pipeline's arguments."""
