"""llama.cpp's samplers: their options, one sequence's chain, and many sequences at once."""
