"""One request on several ranks."""
