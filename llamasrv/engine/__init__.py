"""Tokens in, deltas out: one thread that owns the context and batches every request. Internal to llamasrv."""
