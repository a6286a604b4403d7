"""Runs calls that may never return: on a dead mount, or in a client that has no timeout.

The threads are daemons. Those of `ThreadPoolExecutor` would keep the process from exiting.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

REQUESTS_AT_ONCE = 8


def start(call: Callable[[], Result]) -> Future[Result]:
    """Starts a call in a thread. After a `.result(seconds)` times out, it ends by itself."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="warmpipe-remote", daemon=True).start()
    return future


def concurrently(call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Works as `map` does, on a few items at a time."""
    running: deque[Future[Result]] = deque()
    for item in items:
        running.append(start(partial(call, item)))
        if len(running) == REQUESTS_AT_ONCE:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()
