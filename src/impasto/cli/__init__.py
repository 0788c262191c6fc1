"""The command line: it translates flags into calls of the engine."""
