"""What a graph is: its fields, their checks, and its placement plan."""
