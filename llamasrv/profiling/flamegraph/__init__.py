"""Flamegraphs from py-spy's samples."""
