"""The lifetime of C objects: freed once, after their last use and before whatever they depend on."""

from __future__ import annotations

import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NoReturn, Self

from llamasrv.errors import ClosedError

_process = os.getpid()
# What was left allocated still needs whatever it depends on.
_never_freed: list[Handle] = []


def _note_fork() -> None:
    global _process
    _process = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def process() -> int:
    return _process


def _release(free: Callable[[int], None], address: int, born_in: int, needs: list[Handle], *_outliving: object) -> None:
    # In a forked child the threads and the GPU handles that freeing would wait for are gone.
    if born_in != _process or any(handle.is_stranded() for handle in needs):
        _never_freed.extend(needs)
    else:
        free(address)


def _close_if_alive(reference: weakref.ref[Owner]) -> None:
    if owner := reference():
        owner.close()


class Handle:
    """A pointer that is freed with its last reference, so a call in flight outlives `close()` on another thread."""

    def __init__(self, address: int, free: Callable[[int], None], *outliving: object) -> None:
        self._as_parameter_ = ctypes.c_void_p(address)
        self.process = _process
        self._needs = [other for other in outliving if isinstance(other, Handle)]
        # Never just because the interpreter exits: a daemon thread may still be using the pointer.
        weakref.finalize(self, _release, free, address, _process, self._needs, *outliving).atexit = False

    def is_stranded(self) -> bool:
        """Whether it rests on a worker that is gone, so that llama.cpp would abort on freeing it."""
        return any(handle.is_stranded() for handle in self._needs)


class Closing(ABC):
    """A context manager that closes, and that cannot be copied or pickled."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"This {type(self).__name__} owns native memory, so it cannot be copied or pickled.")


class Owner(Closing):
    """Holds one `Handle` until it is closed, or its parent is."""

    _held: Handle | None = None
    _why_closed: str | None = None

    def __init__(
        self, address: int, free: Callable[[int], None], parent: Owner | None = None, *outliving: Handle
    ) -> None:
        self._held = Handle(address, free, parent._handle if parent else None, *outliving)
        self._children: weakref.WeakSet[Owner] = weakref.WeakSet()
        if parent:
            parent._children.add(self)
        else:
            # Metal aborts at exit if its buffers are still allocated.
            weakref.finalize(self, _close_if_alive, weakref.ref(self))

    @property
    def _handle(self) -> Handle:
        handle = self._held
        if handle is None or handle.process != _process:
            raise self._refusal(type(self).__name__)
        return handle

    def _check_open(self, holder: object) -> None:
        """For a `holder` that is open for as long as this is."""
        if self._held is None or self._held.process != _process:
            raise self._refusal(type(holder).__name__)

    def _refusal(self, name: str) -> ClosedError:
        if self._held is None:
            return ClosedError(self._why_closed or f"This {name} is closed.")
        return ClosedError(f"This {name} belongs to the parent process. Create it after the fork.")

    @property
    def _as_parameter_(self) -> Handle:
        """Lets an owner stand for its pointer in a call of `native.raw`."""
        return self._handle

    def close(self) -> None:
        """Free this object and all that was made from it. Closing twice is harmless."""
        for child in list(self._children):
            child._why_closed = self._why_closed
            child.close()
        self._held = None
