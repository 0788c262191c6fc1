"""The bodies of OpenAI API requests and replies, and their translation to and from jobs."""
