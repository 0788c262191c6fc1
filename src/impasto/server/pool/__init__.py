"""The workers as one service: starting, watching and scaling them, and giving each its jobs."""
