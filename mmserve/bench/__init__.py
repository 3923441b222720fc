"""Times any OpenAI-compatible server on questions about images."""
