"""Jobs: running and retrying them, and storing those that must outlive a worker or the server."""
