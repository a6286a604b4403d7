"""Counts events in memory, and hands them to a writer later, in another thread or at exit."""

import atexit
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from warmpipe.errors import WarmpipeError
from warmpipe.store.watchdog import timeout_seconds
from warmpipe.system import forks

FLUSH_SECONDS = 10.0

Writer = Callable[[Counter[Any]], None]
"""Takes how often each event has happened since it was last called. Equal writers are one."""


class Batches:
    """What this process has counted and not yet written.

    The pause before a write doubles each time, up to `longest_pause` seconds. An urgent event
    leaves only a tenth of it, since a process that a signal ends writes nothing at its exit.
    """

    def __init__(self, longest_pause: float = FLUSH_SECONDS) -> None:
        self._longest_pause = longest_pause
        self.after_fork()
        forks.follow(self)
        atexit.register(self._flush_at_exit)

    def after_fork(self) -> None:
        self._guard = threading.Lock()
        self._flushing = threading.Lock()
        self._events: defaultdict[Writer, Counter[Any]] = defaultdict(Counter)
        self._exiting, self._hurry = threading.Event(), threading.Event()
        self._timer: threading.Thread | None = None
        self._pause = 0.0

    def add(self, writer: Writer, event: object, *, is_urgent: bool = False) -> None:
        with self._guard:
            is_scheduled = bool(self._events)
            self._events[writer][event] += 1
            if is_urgent:
                self._hurry.set()
        if is_scheduled:
            return
        if not self._timer and (multiprocessing := sys.modules.get("multiprocessing.util")):
            # Its forked children end without running `atexit`.
            multiprocessing.Finalize(None, self._flush_at_exit, exitpriority=0)
        timer = threading.Thread(target=self._flush_later, name="warmpipe-stats", daemon=True)
        with suppress(RuntimeError):  # Without a thread, they are written at exit.
            timer.start()
            self._timer = timer

    def flush(self) -> None:
        with self._flushing:  # This makes the exit wait for the timer's write.
            with self._guard:
                events, self._events = self._events, defaultdict(Counter)
                if not self._exiting.is_set():
                    self._hurry.clear()
            for writer, counted in events.items():
                with suppress(WarmpipeError, ValueError):
                    writer(counted)

    def _flush_at_exit(self) -> None:
        """Has the timer's thread write, because newer Pythons start no new thread at exit."""
        if self._exiting.is_set():
            return
        with self._guard:
            self._exiting.set()
            self._hurry.set()
        if self._timer and self._timer.is_alive():
            with suppress(WarmpipeError):
                self._timer.join(timeout_seconds())
        else:
            self.flush()

    def _flush_later(self) -> None:
        self._pause = min(max(FLUSH_SECONDS, 2 * self._pause), self._longest_pause)
        if self._hurry.wait(self._pause):
            self._exiting.wait(self._pause / 10)
        self.flush()
