"""Every error that llamasrv raises on purpose. Each message says what went wrong and what to do."""

from __future__ import annotations

__all__ = [
    "CacheFullError",
    "ClosedError",
    "ContextOverflowError",
    "DecodeError",
    "LibraryError",
    "LlamasrvError",
    "ModelError",
    "RequestError",
]


class LlamasrvError(Exception):
    """The base class of all llamasrv errors."""


class LibraryError(LlamasrvError):
    """llama.cpp's shared library is missing, will not load, or is not the pinned version."""


class ModelError(LlamasrvError):
    """A model cannot be found, converted, loaded or run with the given settings."""


class ClosedError(LlamasrvError):
    """An object was used after `close()`, or in a forked child process."""


class DecodeError(LlamasrvError):
    """A forward pass failed, or generation could not continue."""


class CacheFullError(DecodeError):
    """The KV cache has no room for a batch. Nothing was changed."""


class RequestError(LlamasrvError, ValueError):
    """The caller's input is invalid. `param` names the argument at fault, if there is one."""

    code: str | None = None

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextOverflowError(RequestError):
    """The tokens exceed the context length."""

    code = "context_length_exceeded"
