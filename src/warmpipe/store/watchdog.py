"""Runs work on a cache folder in a thread, and stops waiting when the folder stops answering.

The timeout restarts whenever a file operation returns, so a long prune is not taken for a hang.
"""

import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from warmpipe.errors import StoreError, UsageError
from warmpipe.system import daemons, settings

Result = TypeVar("Result")

DEFAULT_TIMEOUT = 10.0

# The operations that timed out, by process id and folder. A forked child lacks their threads.
_stuck: dict[tuple[int, Path], Future[Any]] = {}


class CacheHung(StoreError):
    """The cache folder has not answered in time."""


class _Watch(threading.local):
    answers: list[int] | None = None
    """In a watched thread, the count of its file operations that have returned."""


_watch = _Watch()


def note_answer() -> None:
    """Tells whoever waits for this thread that the folder is answering."""
    if _watch.answers:
        _watch.answers[0] += 1


def timeout_seconds() -> float:
    seconds = settings.seconds("CACHE_TIMEOUT", DEFAULT_TIMEOUT)
    if not seconds:
        raise UsageError("WARMPIPE_CACHE_TIMEOUT is 0. Set it to a number of seconds above that.")
    return min(seconds, threading.TIMEOUT_MAX)


def is_hung(root: Path) -> bool:
    """Whether an operation on the folder has timed out, and has still not returned."""
    stuck = _stuck.get((os.getpid(), root))
    return stuck is not None and not stuck.done()


class Watchdog:
    """Limits the wait for one folder. Once one watchdog finds that it hangs, all of them know."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._seconds = timeout_seconds()

    def run(self, call: Callable[[], Result], *, is_clean_up: bool = False) -> Result:
        """Returns `call()`, or raises `CacheHung`. While an earlier call hangs, it raises at once.

        A clean-up is started even then, so that it takes effect when the folder answers.
        """
        if _watch.answers:  # This thread is being watched already.
            return call()
        folder, answers = (os.getpid(), self._root), [0]
        was_hung = is_hung(self._root)
        if was_hung and not is_clean_up:
            raise self._hung()

        def watched() -> Result:
            _watch.answers = answers
            return call()

        try:
            future = daemons.start(watched)
        except RuntimeError:  # No thread starts while the interpreter exits.
            if was_hung:
                raise self._hung() from None
            return call()
        if not was_hung:
            if self._ends(future, answers):
                return future.result()
            _stuck[folder] = future
        raise self._hung()

    def _ends(self, future: Future[Result], answers: list[int]) -> bool:
        # Count short waits, so that a pause of the whole process is not blamed on the folder.
        most = max(10, math.ceil(self._seconds))
        silent, heard = 0, 0
        while silent < most:
            if wait([future], self._seconds / most).done:
                return True
            silent, heard = (silent + 1 if answers[0] == heard else 0), answers[0]
        return False

    def _hung(self) -> CacheHung:
        return CacheHung(
            f"the cache {self._root} has not answered for {self._seconds:g} s. "
            "Check its mount, or set WARMPIPE_CACHE_TIMEOUT to wait longer."
        )
