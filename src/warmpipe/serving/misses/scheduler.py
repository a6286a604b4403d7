"""Runs builds, in the calling thread or in threads of their own. Each has a future."""

import contextlib
import math
import threading
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field, replace
from typing import Any, Self

from warmpipe.errors import StoreError
from warmpipe.graph.call import Call, Identity, Signature
from warmpipe.keys.key import Key
from warmpipe.keys.matching import differences
from warmpipe.lookup.libraries import Libraries
from warmpipe.serving.misses.outcomes import Refused
from warmpipe.system import background, capacity, forks
from warmpipe.system.settings import Jobs

Task = Callable[[], Any]


@dataclass(eq=False)
class Job:
    """The build of one graph."""

    identity: Identity
    libraries: Libraries
    warning: str | None = None
    """Logged once the compile starts: why a cached one did not fit."""
    miss: str | None = None
    """Why no cached graph serves. It is told if this machine lacks the tools to build one."""
    key: Key | None = None
    """The calls that the graph will serve. It is known once the call is traced."""
    in_child: Task = lambda: None
    """What a process that is forked meanwhile does instead, since it lacks the job's thread."""
    future: futures.Future[Any] = field(default_factory=futures.Future)


class Scheduler:
    """Knows the builds that are under way.

    An attachment has one for its background builds. `warm` and `cachectl build` make their own,
    with a limit of `at_once` builds. Leaving its context waits for them, or on an error cancels
    them.
    """

    def __init__(self, at_once: Jobs | None = None) -> None:
        self.at_once = capacity.default_jobs() if at_once == "auto" else at_once
        self.cancelled = threading.Event()
        self.started: set[Signature] = set()
        """What a scheduler with a limit has given a thread so far."""
        self.unstored: dict[Signature, StoreError] = {}
        """Those of them that the cache refused, and that a further build would not get in."""
        self._lock = forks.ChildSafeLock()
        self._jobs: list[Job] = []
        self._queue: list[tuple[Job, Task]] = []
        self._compilers = contextlib.ExitStack()
        forks.follow(self)

    def is_building(self, call: Call, besides: Job | None = None) -> bool:
        """Whether a job is under way whose graph may serve the call."""
        return any(
            not differences(job.key, call.request) if job.key else job.identity[0] == call.signature
            for job in list(self._jobs)
            if job is not besides
        )

    def add(self, job: Job, call: Call, most_untraced: float = math.inf) -> bool:
        """Registers the job, unless another covers its call or too many wait for their trace."""
        with self._lock():
            if self.is_building(call) or sum(not each.key for each in self._jobs) >= most_untraced:
                return False
            self._jobs.append(job)
        return True

    def run(self, job: Job, work: Task) -> Any:
        """Does the job in this thread."""
        result = None
        try:
            return (result := work())
        finally:
            self.end(job, result)

    def start(self, job: Job, work: Task) -> None:
        """Does the job in a new thread. With a limit, it first waits until there is room."""
        if self.at_once:
            if not self.started:
                from warmpipe.graph.compiler import client  # A hit does not need it.

                self._compilers.enter_context(client.side_by_side(self.at_once))
            self.started.add(job.identity[0])
            others = {each.future for each in list(self._jobs) if each is not job}
            while len(others) >= self.at_once:
                others = futures.wait(others, return_when=futures.FIRST_COMPLETED).not_done
        thread = threading.Thread(
            target=self.run, args=(job, work), name="warmpipe-build", daemon=True
        )
        try:
            job.future.set_running_or_notify_cancel()
            thread.start()
        except RuntimeError:
            self.end(job)
            raise
        background.Work(cancel=self.cancelled).follow(job.future, thread)

    def start_after_call(self, job: Job, work: Task) -> None:
        self._queue.append((job, work))

    def start_queued(self) -> None:
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            while self._queue:
                self.start(*self._queue.pop(0))

    def end(self, job: Job, result: object = None) -> None:
        with self._lock():
            if job in self._jobs:
                self._jobs.remove(job)
            reason = result.reason if isinstance(result, Refused) else None
            if self.at_once and type(reason) is StoreError:  # A lock's timeout may pass.
                self.unstored[job.identity[0]] = reason
            if not job.future.done():
                job.future.set_result(result)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for all jobs. Returns `False` if `timeout` seconds came first."""
        self.start_queued()
        return not futures.wait([job.future for job in list(self._jobs)], timeout).not_done

    def after_fork(self) -> None:
        """Only queues the child's jobs, since most children never call the model."""
        is_cancelled, self.cancelled = self.cancelled.is_set(), threading.Event()
        if is_cancelled:
            self.cancelled.set()
        inherited = [] if is_cancelled else self._jobs
        self._jobs = [replace(job, future=futures.Future()) for job in inherited]
        self._queue = [(job, job.in_child) for job in self._jobs]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._compilers:
            if error:
                self.cancelled.set()
            self.wait()
