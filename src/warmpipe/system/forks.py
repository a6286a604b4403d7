"""Keeps `fork` safe. A child has only the forking thread, and inherits the others' locks."""

import importlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

_DELAY_SECONDS = 5


class Inherited(Protocol):
    """An object with state that belongs to threads."""

    def after_fork(self) -> None:
        """Runs in the child, before anything else does."""


_inherited: weakref.WeakSet[Inherited] = weakref.WeakSet()
_undivided = threading.RLock()
_delays: set[futures.Future[None]] = set()


def follow(inherited: Inherited) -> None:
    """Has `after_fork` called in each child, for as long as the object lives."""
    _inherited.add(inherited)


def postponed() -> AbstractContextManager[Any]:
    """Makes other threads' forks wait, during work that a child must not inherit half done."""
    return _undivided


@contextmanager
def delayed() -> Iterator[None]:
    """Makes forks wait for a few seconds at most, while a remote's client may be half imported."""
    _delays.add(ended := futures.Future[None]())
    try:
        yield
    finally:
        _delays.discard(ended)
        ended.set_result(None)


def wait_before_other_hooks() -> None:
    """Makes a fork wait for `postponed` work before it runs the hooks registered so far."""
    if hasattr(os, "register_at_fork"):
        release = _undivided.release
        os.register_at_fork(
            before=_undivided.acquire, after_in_parent=release, after_in_child=release
        )


def imported(name: str) -> Any:
    """Imports a module while forks wait. A child would inherit the import's lock, and hang."""
    with nullcontext() if name in sys.modules else _undivided:
        return importlib.import_module(name)


class ChildSafeLock:
    """A reentrant lock that is free in a forked child."""

    def __init__(self) -> None:
        self.after_fork()
        follow(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def __call__(self) -> AbstractContextManager[Any]:
        return self._lock


def _before_fork() -> None:
    futures.wait([*_delays], _DELAY_SECONDS)
    _undivided.acquire()


def _in_child() -> None:
    _delays.clear()
    _undivided.release()
    for inherited in list(_inherited):
        inherited.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_undivided.release, after_in_child=_in_child
    )
