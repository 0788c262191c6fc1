"""What outlives a worker, or the server: jobs and uploaded voices."""
