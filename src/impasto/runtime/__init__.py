"""Where Impasto's own processes run: on this machine, or on the nodes of a Ray cluster."""
