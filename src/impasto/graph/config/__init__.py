"""A graph's configuration: its schema, validation, loading and placement plan."""
