"""Benchmarks of one model: ggml operations, decode steps, parameter sweeps and speculative decoding."""
