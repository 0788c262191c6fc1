"""Jobs that outlive a worker, or the server."""
