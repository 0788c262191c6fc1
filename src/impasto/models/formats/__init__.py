"""Weight files: reading their formats, and loading them into a component."""
