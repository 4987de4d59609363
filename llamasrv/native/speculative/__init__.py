"""What speculative decoding needs of llama.cpp and of C: contexts, hidden states and the token recycling table."""
