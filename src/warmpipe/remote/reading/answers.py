"""Remembers what a remote has answered, so that a run of misses does not ask it again and again."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

from warmpipe.system import chance, forks
from warmpipe.system.daemons import Result

MAX_ANSWERS = 1024


class _Answer(NamedTuple):
    value: Future[Any]
    asked: float
    until: float


class Answers:
    """Answers by question. Each lasts between half of `seconds` and all, so nodes ask apart."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.after_fork()
        forks.follow(self)

    def after_fork(self) -> None:
        self._guard = threading.Lock()
        self._answers: dict[Hashable, _Answer] = {}

    def get(
        self, question: Hashable, ask: Callable[[], Result], since: float = -math.inf
    ) -> Result:
        """Calls `ask`, unless it was called after `since`. Threads that ask together share it."""
        now = time.monotonic()
        new = _Answer(Future(), now, now + self._seconds * chance.uniform(0.5, 1))
        with self._guard:
            answer = self._answers.pop(question, new)
            if not (since <= answer.asked and now < answer.until) or _has_failed(answer):
                answer = new
            self._answers[question] = answer
            if len(self._answers) > MAX_ANSWERS:
                del self._answers[next(iter(self._answers))]
        if answer is new:
            try:
                new.value.set_result(ask())
            except BaseException as error:
                new.value.set_exception(error)
        result: Result = answer.value.result()
        return result


def _has_failed(answer: _Answer) -> bool:
    return answer.value.done() and answer.value.exception() is not None
