"""The voice graph: speech to text, a chat model, and text to speech."""
