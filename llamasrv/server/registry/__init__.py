"""The models that a server has: their specs, loading and unloading, and the memory budget."""
