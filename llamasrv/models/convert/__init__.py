"""Converts safetensors checkpoints to GGUF, without torch."""

from llamasrv.models.convert.pipeline import convert

__all__ = ["convert"]
