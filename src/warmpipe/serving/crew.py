"""Compiles the graphs of rehearsals side by side."""

import contextlib
import threading
from collections.abc import Hashable
from typing import Self

from warmpipe.serving.scheduler import Background, Work
from warmpipe.system import capacity
from warmpipe.system.settings import Jobs


class Crew:
    """Runs up to `jobs` builds at once. A rehearsal goes on eagerly meanwhile, to find more.

    Leaving its context waits for them, or on an error cancels them.
    """

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = capacity.default_jobs() if jobs == "auto" else jobs
        self._free = threading.Semaphore(self._jobs)
        self._background = Background()
        self._taken: set[Hashable] = set()
        self._exit = contextlib.ExitStack()

    @property
    def cancelled(self) -> threading.Event:
        return self._background.cancelled

    @property
    def started(self) -> int:
        return len(self._taken)

    def if_any(self) -> Self | None:
        """`None` for one job, which a rehearsal does by itself."""
        return self if self._jobs > 1 else None

    def takes(self, graph: Hashable) -> bool:
        """Each graph has one try here. What failed is then built alone, where its error is told."""
        return graph not in self._taken

    def start(self, graph: Hashable, work: Work) -> None:
        """Waits until there is room. So it holds few graphs that other machines could build."""
        if not self._taken:
            from warmpipe.graph.compiler import client  # A hit does not need it.

            self._exit.enter_context(client.side_by_side(self._jobs))
        self._taken.add(graph)
        self._free.acquire()

        def run() -> None:
            try:
                work()
            finally:
                self._free.release()

        self._background.start(run, lambda: None)

    def wait(self) -> None:
        self._background.wait(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._exit:
            if kind:
                self.cancelled.set()
            self.wait()
