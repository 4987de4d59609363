"""Answers files in OpenAI's batch format with the server's own routes, and no socket."""
