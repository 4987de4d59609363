"""Manages the lifetime of C objects: each is freed once, after its last use and before the objects it depends on."""

from __future__ import annotations

import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NoReturn, Self

from llamasrv.errors import ClosedError

_pid = os.getpid()
# The dependencies of objects that could not be freed. They must then stay allocated too.
_leaked: list[Handle] = []


def _refresh_pid() -> None:
    global _pid
    _pid = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_refresh_pid)


def process() -> int:
    """Return this process's id, without a system call. Comparing it with an earlier value detects a fork."""
    return _pid


def _release(
    free: Callable[[int], None], address: int, creator_pid: int, dependencies: list[Handle], *_keep_alive: object
) -> None:
    """Free a C object, or leak it where freeing would hang or abort. The finalizer holds `_keep_alive` until then."""
    # In a forked child, freeing would wait for threads and GPU handles that exist only in the parent.
    if creator_pid != _pid or any(handle.is_disconnected() for handle in dependencies):
        _leaked.extend(dependencies)
    else:
        free(address)


def _close_if_alive(reference: weakref.ref[Owner]) -> None:
    if owner := reference():
        owner.close()


class Handle:
    """A C pointer that is freed when its last reference goes, and that holds `keep_alive` until after that.

    A ctypes call holds a reference to its arguments, so `close()` on another thread cannot free one during the call.
    """

    def __init__(self, address: int, free: Callable[[int], None], *keep_alive: object) -> None:
        self._as_parameter_ = ctypes.c_void_p(address)
        self.process = _pid
        self._dependencies = [other for other in keep_alive if isinstance(other, Handle)]
        finalizer = weakref.finalize(self, _release, free, address, _pid, self._dependencies, *keep_alive)
        # Do not free at interpreter exit: a daemon thread may still be using the pointer.
        finalizer.atexit = False

    def is_disconnected(self) -> bool:
        """Return whether it depends on a lost RPC worker, in which case llama.cpp would abort on freeing it."""
        return any(handle.is_disconnected() for handle in self._dependencies)


class Closing(ABC):
    """Base class for objects with native resources: `with` closes them, and they cannot be copied or pickled."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"This {type(self).__name__} owns native memory, so it cannot be copied or pickled.")


class Owner(Closing):
    """Base class for the wrappers of C objects. It holds one `Handle` until it is closed, or its parent is."""

    _held: Handle | None = None
    """None once closed."""
    why_closed: str | None = None
    """The message for `ClosedError`, if a failure closed it."""

    def __init__(
        self, address: int, free: Callable[[int], None], parent: Owner | None = None, *keep_alive: Handle
    ) -> None:
        self._held = Handle(address, free, parent._handle if parent else None, *keep_alive)
        self._children: weakref.WeakSet[Owner] = weakref.WeakSet()
        if parent:
            parent._children.add(self)
        else:
            # Metal aborts at exit if its buffers are still allocated.
            weakref.finalize(self, _close_if_alive, weakref.ref(self))

    @property
    def _handle(self) -> Handle:
        """The handle. Raises `ClosedError` after `close`, and in a forked child."""
        handle = self._held
        if handle is None or handle.process != _pid:
            raise self._closed_error(type(self).__name__)
        return handle

    def check_open(self, holder: object) -> None:
        """Raise `ClosedError` as `_handle` would, but in the name of `holder`, an object that wraps this one."""
        if self._held is None or self._held.process != _pid:
            raise self._closed_error(type(holder).__name__)

    def _closed_error(self, name: str) -> ClosedError:
        if self._held is None:
            return ClosedError(self.why_closed or f"This {name} is closed.")
        return ClosedError(f"This {name} belongs to the parent process. Create it after the fork.")

    @property
    def _as_parameter_(self) -> Handle:
        """Lets an owner stand for its pointer in a call of `native.raw`."""
        return self._handle

    def close_with(self, child: Owner) -> None:
        """Make closing this object close `child` too."""
        self._children.add(child)

    def close(self) -> None:
        """Free this object and all that was made from it. Closing twice is harmless."""
        for child in list(self._children):
            child.why_closed = self.why_closed
            child.close()
        self._held = None
