"""Measurement tools that need C: the native reference loop and the timer of ggml operations."""
