"""Runs builds beside the serving threads, and ends them before the interpreter does."""

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable

from warmpipe.system import forks

Work = Callable[[], None]

_EXIT_SECONDS = 30


class Background:
    """The threads of one attachment's background builds."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        # By the event of its end. Ctrl-C in `Thread.join` would mark a running thread as ended.
        self._unfinished: dict[threading.Event, Work] = {}
        self._inherited: list[Work] = []
        self._held_back: list[tuple[Work, Work]] = []
        forks.follow(self)

    def start(self, work: Work, in_child: Work) -> None:
        """A child that is forked meanwhile has no such thread, and does `in_child` instead."""
        ended = threading.Event()

        def run() -> None:
            try:
                work()
            finally:
                del self._unfinished[ended]
                ended.set()

        self._unfinished[ended] = in_child
        try:
            threading.Thread(target=run, name="warmpipe-build", daemon=True).start()
        except RuntimeError:
            del self._unfinished[ended]
            raise
        _running.add(self)
        # Registered last, so that it runs before the store's and the compiler's own clean-up.
        atexit.unregister(_end_all)
        atexit.register(_end_all)

    def start_after_call(self, work: Work, in_child: Work) -> None:
        self._held_back.append((work, in_child))

    def note_end_of_call(self) -> None:
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            while self._held_back:
                self.start(*self._held_back.pop(0))

    def resume(self) -> None:
        """Starts what a fork left over. Only now, since most children never call the model."""
        inherited, self._inherited = self._inherited, []
        for work in inherited:
            self.start(work, work)

    def wait(self, timeout: float | None) -> bool:
        if not self.cancelled.is_set():
            self.resume()
        self.note_end_of_call()
        deadline = None if timeout is None else time.monotonic() + timeout
        for ended in list(self._unfinished):
            ended.wait(None if deadline is None else max(0, deadline - time.monotonic()))
        return not self._unfinished

    def after_fork(self) -> None:
        self._inherited += self._unfinished.values()
        self._unfinished.clear()
        self._held_back.clear()
        was_cancelled, self.cancelled = self.cancelled.is_set(), threading.Event()
        if was_cancelled:
            self.cancelled.set()


_running: weakref.WeakSet[Background] = weakref.WeakSet()


def _end_all() -> None:
    for background in _running:
        background.cancelled.set()
    for background in _running:
        background.wait(_EXIT_SECONDS)
