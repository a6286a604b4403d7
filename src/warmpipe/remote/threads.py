"""Makes requests to a remote in threads, a few at a time."""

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
