"""HTTP: the application, its guards, and the bodies of requests and replies."""
