"""What the routes of a graph share: chat messages, voices, subtitles and results. None of it needs a model."""
