"""Runs builds beside the serving threads, and ends them before the interpreter does."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable

_EXIT_SECONDS = 30


class Background:
    """The threads of one attachment's background builds."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name="warmpipe-build", daemon=True)
        thread.start()
        self._threads.append(thread)
        _running.add(self)
        # Registered last, so that it runs before the store's and the compiler's own clean-up.
        atexit.unregister(_end_all)
        atexit.register(_end_all)

    def wait(self, timeout: float | None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        for thread in self._threads:
            thread.join(None if deadline is None else max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)


_running: weakref.WeakSet[Background] = weakref.WeakSet()


def _end_all() -> None:
    for background in _running:
        background.cancelled.set()
    for background in _running:
        background.wait(_EXIT_SECONDS)
