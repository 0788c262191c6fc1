"""The caller's side of a running graph: its requests, and the processes that it keeps alive."""
