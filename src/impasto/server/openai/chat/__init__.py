"""What the routes of a graph share: bodies, chat messages, the choice of a voice, and subtitles."""
