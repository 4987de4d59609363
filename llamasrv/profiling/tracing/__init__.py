"""Per-token timings: recording an engine's steps, and analysing the recording."""
