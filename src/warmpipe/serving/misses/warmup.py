"""A rehearsal of a pipeline call, in which each distinct call of a component is computed once."""

import contextlib
import copy
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from warmpipe.errors import WarmpipeError
from warmpipe.graph.ranks import stand_ins
from warmpipe.graph.torch_compat import internals
from warmpipe.keys.key import Key
from warmpipe.serving.misses.scheduler import Scheduler

_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 1, 10

_thread = threading.local()
logger = logging.getLogger("warmpipe")


class Rehearsal:
    """The state of one rehearsal, which is how `warm` and `cachectl build` find every graph."""

    def __init__(self, *, collects_problems: bool, scheduler: Scheduler) -> None:
        self.started = time.monotonic()
        self.is_in_step = stand_ins.are_ranks_in_step()
        """Whether other ranks may wait for it, so that it must skip and repeat no collective."""
        self.scheduler = None if scheduler.at_once == 1 or self.is_in_step else scheduler
        """Runs its builds side by side, if more than one may run at a time."""
        self.is_unfinished = False
        """Whether it has left a build to the scheduler, and so must be repeated."""
        self.collects_problems = collects_problems
        """Whether a call with no graph is added to `problems` and runs eagerly, or raises."""
        self.problems: dict[object, WarmpipeError] = {}
        self.entries: dict[str, str] = {}
        """The components that had graphs, by entry id."""
        self.keys: dict[str, Key] = {}
        """The keys of all the entries that were used, with or without a graph, by id."""
        self._outputs: dict[object, Any] = {}
        self._calls = 0
        self._next_notice = 0.0

    def once(self, call: object, compute: Callable[[], Any]) -> Any:
        """Computes a call once, and then repeats its output. Only shapes decide the next calls."""
        if call not in self._outputs:
            self._outputs[call] = compute()
            self._next_notice = time.monotonic() + _FIRST_NOTICE_SECONDS
        self.note_call()
        # A collective's result can be copied only once it has arrived.
        output = self._outputs[call]
        leaves = internals.leaves(output)
        arrived = {id(each): each.wait().clone() for each in leaves if _is_in_flight(each)}
        return copy.deepcopy(output, arrived)

    def note_call(self) -> None:
        """Logs progress now and then, since a long and silent schedule looks like a hang."""
        self._calls += 1
        if time.monotonic() >= self._next_notice:
            self._next_notice = time.monotonic() + _NOTICE_SECONDS
            logger.info("walking the schedule for further shapes: %d calls so far", self._calls)


def _is_in_flight(value: object) -> bool:
    return type(value).__name__ == "AsyncCollectiveTensor"


def current() -> Rehearsal | None:
    return getattr(_thread, "rehearsal", None)


@contextlib.contextmanager
def rehearsing(rehearsal: Rehearsal, arguments: object) -> Iterator[None]:
    """Makes this thread's calls a rehearsal. Afterwards it puts all random state back."""
    generators = [item for item in internals.leaves(arguments) if isinstance(item, torch.Generator)]
    states = [generator.get_state() for generator in generators]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    outer, _thread.rehearsal = current(), rehearsal
    try:
        with torch.random.fork_rng(devices=list(gpus)), torch.no_grad():
            yield
    finally:
        _thread.rehearsal = outer
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
