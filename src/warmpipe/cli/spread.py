"""Reads a large cache in several processes. Only a command may fork: it has no other threads."""

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import msgspec

from warmpipe.keys.entry import Entry
from warmpipe.store.upkeep import Describe

_LEAST_SHARE = 500  # Fewer manifests don't repay a fork.
_MOST_PROCESSES = 8


def across_cores(describe: Describe, paths: list[str]) -> list[Entry]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    count = max(1, min(cores, _MOST_PROCESSES, len(paths) // _LEAST_SHARE))
    own, *others = (partial(describe, paths[start::count]) for start in range(count))
    with ExitStack() as children:
        results = [_start(work, children) for work in others]
        return own() + [entry for result in results for entry in result()]


def _start(work: Callable[[], list[Entry]], children: ExitStack) -> Callable[[], list[Entry]]:
    """Returns a function that gives the result. What a child fails at, the parent does itself."""
    reading, writing = os.pipe()
    pipe = children.enter_context(os.fdopen(reading, "rb"))
    with os.fdopen(writing, "wb") as reply:
        try:
            child = os.fork()
        except OSError:
            return work
        if child == 0:
            try:
                pipe.close()
                reply.write(msgspec.json.encode(work()))
                reply.flush()
            finally:
                os._exit(0)
    children.callback(_end, child)

    def result() -> list[Entry]:
        try:
            return msgspec.json.decode(pipe.read(), type=list[Entry])
        except msgspec.DecodeError:
            return work()

    return result


def _end(child: int) -> None:
    with suppress(ChildProcessError, ProcessLookupError):  # Where SIGCHLD is ignored.
        if os.waitpid(child, os.WNOHANG) == (0, 0):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
