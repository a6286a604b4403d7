"""Runs calls that may never return: on a dead mount, or in a client that has no timeout.

The threads are daemons. Those of `ThreadPoolExecutor` would keep the process from exiting.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def start(call: Callable[[], Result]) -> Future[Result]:
    """Starts a call in a new thread, which goes on even if the caller stops waiting for it."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="warmpipe-io", daemon=True).start()
    return future
