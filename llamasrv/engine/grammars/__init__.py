"""Constraints: llguidance for schemas and regular expressions, llama.cpp for GBNF, and ways to combine them."""
