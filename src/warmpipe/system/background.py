"""Owns the work that goes on beside the program: builds, pushes, prunes and the writing of counts.

The exit waits for all of it together, and for at most `EXIT_SECONDS`.
"""

import atexit
import logging
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from warmpipe.system import daemons, forks

# Kubernetes kills a pod this long after it has asked it to stop.
EXIT_SECONDS = 30.0

_log = logging.getLogger("warmpipe")


class Work:
    """Tasks of one kind, such as the pushes to one remote.

    The exit sets `cancel`, and waits until `exit_seconds` after it began. If a task is still
    unfinished then, it logs `loss`.
    """

    def __init__(
        self,
        exit_seconds: float = EXIT_SECONDS,
        *,
        cancel: threading.Event | None = None,
        loss: str = "",
    ) -> None:
        self.exit_seconds = min(exit_seconds, EXIT_SECONDS)
        self.cancel, self.loss = cancel, loss
        self.after_fork()
        forks.follow(self)

    def after_fork(self) -> None:
        self.is_awaited = threading.Event()

    def start(self, task: Callable[[], object]) -> None:
        """Starts a task in a thread. If no thread starts, as during the exit, does it at once."""
        try:
            self.follow(daemons.start(task))
        except RuntimeError:
            self.is_awaited.set()
            task()

    def follow(self, task: Future[Any], thread: threading.Thread | None = None) -> None:
        """Takes in a task that runs already. Once it is done, the exit waits for its `thread` too.

        A daemon thread that frees a tensor while the interpreter ends would abort the process.
        """
        _process.add(task, self)
        if thread:
            _process.threads[thread] = task

    def pause(self, seconds: float) -> bool:
        """Lets a task sleep. Returns true, at once, if somebody waits for this work."""
        return _process.is_exiting() or self.is_awaited.wait(seconds)


def wait(works: Collection[Work], timeout: float | None) -> bool:
    """Waits for these works, and for what they start. Returns false if `timeout` came first."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    for work in works:
        work.is_awaited.set()
    try:
        while tasks := [task for task, work in _process.unfinished() if work in works]:
            left = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
            if futures.wait(tasks, max(0, left)).not_done:
                return False
        return True
    finally:
        for work in works:
            work.is_awaited.clear()


def is_exiting() -> bool:
    return _process.is_exiting()


def at_the_end(step: Callable[[], None]) -> None:
    """Has the exit call `step`, after it has waited for all the work."""
    _process.last_steps.append(step)


class _Process:
    """This process's unfinished tasks. A forked child has none."""

    def __init__(self) -> None:
        self.last_steps: list[Callable[[], None]] = []
        self.after_fork()
        forks.follow(self)

    def after_fork(self) -> None:
        self._tasks: dict[Future[Any], Work] = {}
        self.threads = weakref.WeakKeyDictionary[threading.Thread, Future[Any]]()
        self._exit_began: float | None = None
        self._has_told_multiprocessing = False

    def add(self, task: Future[Any], work: Work) -> None:
        self._tasks[task] = work
        task.add_done_callback(lambda done: self._tasks.pop(done, None))
        multiprocessing = sys.modules.get("multiprocessing.util")
        if multiprocessing and not self._has_told_multiprocessing:
            self._has_told_multiprocessing = True
            # Its forked children end without running `atexit`.
            multiprocessing.Finalize(None, self._end_if_child, exitpriority=0)

    def unfinished(self) -> list[tuple[Future[Any], Work]]:
        return [(task, work) for task, work in self._tasks.copy().items() if not task.done()]

    def is_exiting(self) -> bool:
        return self._exit_began is not None

    def end(self) -> None:
        if self._exit_began is not None:
            return
        self._exit_began = began = time.monotonic()
        for _, work in self.unfinished():
            work.is_awaited.set()
            if work.cancel:
                work.cancel.set()

        def seconds_left(work: Work) -> float:
            return began + work.exit_seconds - time.monotonic()

        # A task may start another, as a build starts its push.
        while awaited := [work for _, work in self.unfinished() if seconds_left(work) > 0]:
            wait(awaited[:1], seconds_left(awaited[0]))
        for thread, task in [*self.threads.items()]:
            if task.done():
                thread.join(max(0, began + EXIT_SECONDS - time.monotonic()))
        for loss in {work.loss for _, work in self.unfinished() if work.loss}:
            _log.warning("%s", loss)
        for step in self.last_steps:
            step()

    def _end_if_child(self) -> None:
        if sys.modules["multiprocessing"].parent_process():
            self.end()


_process = _Process()
# Exit hooks run in reverse order. This registers the one that removes temporary folders first, so
# that builds are cancelled while they still have theirs.
weakref.finalize(_process, lambda: None)
atexit.register(_process.end)
