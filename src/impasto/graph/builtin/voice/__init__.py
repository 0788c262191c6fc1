"""Speech to text, a chat model, and text to speech."""
