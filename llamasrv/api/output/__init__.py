"""Turns the engine's deltas into what a caller reads."""
