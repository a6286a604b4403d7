"""Keeps `fork` safe. A child has only the forking thread, and inherits the others' locks."""

import importlib
import os
import sys
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol


class Inherited(Protocol):
    """An object with state that belongs to threads."""

    def after_fork(self) -> None:
        """Runs in the child, before anything else does."""


_inherited: weakref.WeakSet[Inherited] = weakref.WeakSet()
_undivided = threading.RLock()


def follow(inherited: Inherited) -> None:
    """Has `after_fork` called in each child, for as long as the object lives."""
    _inherited.add(inherited)


def postponed() -> AbstractContextManager[Any]:
    """Makes other threads' forks wait, during work that a child must not inherit half done."""
    return _undivided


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


def _in_child() -> None:
    _undivided.release()
    for inherited in list(_inherited):
        inherited.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_undivided.acquire, after_in_parent=_undivided.release, after_in_child=_in_child
    )
