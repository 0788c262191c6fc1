"""The inside of a stage process: building its stages, queueing and running their requests, and sending results."""
