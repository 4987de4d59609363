"""Turns messages, tools and documents into the tokens of a prompt."""
