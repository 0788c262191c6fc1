"""A router for each family of routes. They only translate: bodies into orders, and outcomes into replies."""
