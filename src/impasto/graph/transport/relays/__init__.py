"""The back ends of the relay. Each is imported only by a graph that names it."""
