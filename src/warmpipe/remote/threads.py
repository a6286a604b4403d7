"""Makes requests to a remote in threads: a few at a time, or beside the program's own work."""

import atexit
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from warmpipe.system import daemons

Item = TypeVar("Item")
Result = TypeVar("Result")

REQUESTS_AT_ONCE = 8

_WAIT_SECONDS = 5
_unfinished: set[Future[None]] = set()


def concurrently(call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, but runs a few calls at a time in threads. An error waits for those under way."""
    running: deque[Future[Result]] = deque()

    def oldest() -> Result:
        if running[0].exception():
            futures.wait(running)
        return running.popleft().result()

    for item in items:
        running.append(daemons.start(partial(call, item)))
        if len(running) == REQUESTS_AT_ONCE:
            yield oldest()
    while running:
        yield oldest()


def in_background(call: Callable[[], None]) -> Future[None]:
    """Starts work that no call waits for. The exit waits a little, and so does a fork.

    A child would hang on a client that this work had half imported.
    """
    work = daemons.start(call)
    _unfinished.add(work)
    work.add_done_callback(_unfinished.discard)
    return work


@atexit.register
def _wait_a_little() -> None:
    futures.wait([*_unfinished], _WAIT_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_a_little, after_in_child=_unfinished.clear)
