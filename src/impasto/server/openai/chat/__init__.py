"""What a graph's routes share: request bodies, chat messages, and voices."""
