"""The relay's back ends. Each is imported only by a graph that uses it."""
