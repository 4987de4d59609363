"""KV cache accounting: slots, prefix caching, checkpoints, and the host cache for evicted prefixes."""
