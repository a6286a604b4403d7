"""Makes requests to a remote in threads: a few at a time, or beside the program's own work."""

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

_FORK_WAIT_SECONDS = 5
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
    """Starts work that nobody waits for. A fork waits a little, as it may be importing a client."""
    work = daemons.start(call)
    _unfinished.add(work)
    work.add_done_callback(_unfinished.discard)
    return work


def _before_fork() -> None:
    futures.wait([*_unfinished], _FORK_WAIT_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_unfinished.clear)
