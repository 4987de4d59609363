"""The lifetime of C objects: freed once, after their last use and before whatever they depend on."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import NoReturn, Self

from llamasrv.errors import ClosedError

_process = os.getpid()


def _note_fork() -> None:
    global _process
    _process = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def process() -> int:
    return _process


def _release(free: Callable[[int], None], address: int, born_in: int, *_outliving: object) -> None:
    # In a forked child the threads and the GPU handles that freeing would wait for are gone.
    if born_in == _process:
        free(address)


def _close_if_alive(reference: weakref.ref[Owner]) -> None:
    if owner := reference():
        owner.close()


class Handle:
    """A pointer that is freed with its last reference, so a call in flight outlives `close()` on another thread."""

    def __init__(self, address: int, free: Callable[[int], None], *outliving: object) -> None:
        self._as_parameter_ = ctypes.c_void_p(address)
        self.process = _process
        # Never just because the interpreter exits: a daemon thread may still be using the pointer.
        weakref.finalize(self, _release, free, address, _process, *outliving).atexit = False


class Owner:
    """Holds one `Handle` until it is closed, or its parent is."""

    _held: Handle | None = None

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
        if handle is None:
            raise ClosedError(f"This {type(self).__name__} is closed.")
        if handle.process != _process:
            raise ClosedError(f"This {type(self).__name__} belongs to the parent process. Create it after the fork.")
        return handle

    @property
    def _as_parameter_(self) -> Handle:
        """Lets an owner stand for its pointer in a call of `native.raw`."""
        return self._handle

    def close(self) -> None:
        """Free this object and all that was made from it. Closing twice is harmless."""
        for child in list(self._children):
            child.close()
        self._held = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} owns native memory, so it cannot be copied or pickled.")
