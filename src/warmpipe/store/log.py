"""Counts events in memory, and writes the counts to a cache or a remote."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent import futures
from typing import Any, NamedTuple

from warmpipe.system import background, chance, daemons, forks

# Only this many kinds of event are kept from one write to the next: the most frequent ones.
MAX_KEPT = 2000
# The longest that a caller waits for a write. It leaves time to open a connection to a server.
WAIT_SECONDS = 3.0

Write = Callable[[Counter[Any]], bool]
"""Writes how often each event has happened. It returns false if it wrote nothing."""


class Pace(NamedTuple):
    """The seconds between a log's writes. Each pause is twice the one before."""

    first: float
    longest: float
    after_failure: float = 3600
    may_lose: float = 0
    """The share of an event's count that `Log.keep` may leave for a later write."""
    spread: float = 0
    """The share of each pause that may be left out at random, so that nodes write apart."""


class Log:
    """The counts that this process has not written yet to one place. A failed write keeps them.

    With `writes_totals`, each write also gets all that was written before.
    """

    def __init__(
        self, write: Write, pace: Pace, exit_seconds: float, *, writes_totals: bool = False
    ) -> None:
        self._write, self._pace, self._writes_totals = write, pace, writes_totals
        self._work = background.Work(exit_seconds)
        self.after_fork()
        forks.follow(self)

    def after_fork(self) -> None:
        self._guard = threading.Lock()
        self._writing = threading.Lock()
        self._counts: Counter[Any] = Counter()
        self._written: Counter[Any] = Counter()
        self._has_thread = self._has_failed = False
        self._overdue: futures.Future[bool] | None = None
        self._pause = self._pace.first

    def count(self, event: Hashable) -> None:
        """Counts an event. A thread writes it later, or at the exit."""
        with self._guard:
            self._counts[event] += 1
            had_thread, self._has_thread = self._has_thread, True
        if not had_thread:
            self._work.start(self._keep_writing)

    def keep(self, event: Hashable) -> None:
        """Counts an event, and waits until it is written, so that it outlasts a fatal signal.

        A signal handler could not do that: Python runs none while its main thread is in native
        code. Nobody waits while an earlier write is overdue, or if the last one failed.
        """
        is_due = self._is_due(event)
        self.count(event)
        if not is_due or self._has_failed or (self._overdue and not self._overdue.done()):
            return
        try:
            write = daemons.start(self.flush)
        except RuntimeError:  # The process is exiting, so `count` has written it.
            return
        self._work.follow(write)
        if futures.wait([write], WAIT_SECONDS).not_done:
            self._overdue = write

    def flush(self) -> bool:
        """Writes the counts now. Returns false if that failed."""
        with self._writing:
            with self._guard:
                counts, self._counts = self._counts, Counter()
            if not counts:
                return True
            total = self._written + counts
            self._has_failed = not self._write(total)
            if not self._has_failed:
                if self._writes_totals:
                    self._written = Counter(dict(total.most_common(MAX_KEPT)))
                return True
            with self._guard:
                self._counts.update(dict(counts.most_common(MAX_KEPT)))
            return False

    def _is_due(self, event: Hashable) -> bool:
        """Whether one more such event would leave too much of its count unwritten."""
        if len(self._written) >= MAX_KEPT:  # An event that was forgotten would always look new.
            return False
        unwritten = self._counts[event] + 1
        return unwritten > self._pace.may_lose * (self._written[event] + unwritten)

    def _keep_writing(self) -> None:
        has_failed, is_last = False, False
        while not is_last:
            is_last = self._sleep(has_failed)
            try:
                has_failed = not self.flush()
            except Exception:  # Counts that can't be encoded must not stop the later ones.
                _log.debug("counts were dropped", exc_info=True)
            with self._guard:
                is_last = is_last or not self._counts
                self._has_thread = not is_last

    def _sleep(self, has_failed: bool) -> bool:
        """Waits for the next write. Returns true if the process is exiting."""
        pace = self._pace
        seconds = pace.after_failure if has_failed else self._pause
        seconds *= 1 - pace.spread * chance.uniform(0, 1)
        self._pause = min(2 * self._pause, pace.longest)
        return self._work.pause(seconds)


_log = logging.getLogger("warmpipe")
_logs: dict[Hashable, Log] = {}


def log_for(place: Hashable, make: Callable[[], Log]) -> Log:
    """This process's one log for a place, which all its attachments share."""
    return _logs.get(place) or _logs.setdefault(place, make())
