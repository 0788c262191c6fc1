"""The `impasto` command line, which translates flags into calls of the engine and the server."""
