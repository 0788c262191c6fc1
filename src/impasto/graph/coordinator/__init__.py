"""The client's side of a running graph: tracking its requests, and starting and supervising its stage processes."""
