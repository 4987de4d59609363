"""Constrained decoding: llguidance for JSON Schema and regexes, llama.cpp for GBNF, and combinators for both."""
