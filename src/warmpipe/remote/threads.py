"""Makes a few requests to a remote at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from warmpipe.system import daemons

Item = TypeVar("Item")
Result = TypeVar("Result")

REQUESTS_AT_ONCE = 8


def concurrently(call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, but runs a few calls at a time in threads."""
    running: deque[Future[Result]] = deque()
    for item in items:
        running.append(daemons.start(partial(call, item)))
        if len(running) == REQUESTS_AT_ONCE:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()
