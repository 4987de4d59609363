"""Converts checkpoints to GGUF: Llama and BERT by itself, and all others with llama.cpp's converter."""

from llamasrv.models.convert.pipeline import convert, is_bert

__all__ = ["convert", "is_bert"]
