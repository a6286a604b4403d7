"""What an attachment tells its user: counters, and each warning once."""

import dataclasses
import logging
from collections import Counter
from typing import Any

from warmpipe.errors import WarmpipeError
from warmpipe.graph.errors import ModelFault, TooManyVariants
from warmpipe.system import forks

logger = logging.getLogger("warmpipe")

_MAX_WARNINGS = 1000


@dataclasses.dataclass(frozen=True)
class AttachmentStats:
    """An attachment's counters since `attach`."""

    compiles: int = 0
    loads: int = 0
    """Graphs that came from the cache or a remote."""
    compiled_calls: int = 0
    eager_calls: int = 0
    refusals: int = 0
    """Misses for which the cache had a graph that did not fit."""
    seconds_spent: float = 0.0
    """On compiling and loading."""
    seconds_saved: float = 0.0
    """The time that the loaded graphs took to build, less the time that they took to load."""
    captures: int = 0
    """Compiled calls that recorded a CUDA graph."""
    replayed_calls: int = 0
    """Compiled calls that replayed one."""
    uncaptured_calls: int = 0
    """Compiled calls that ran without the CUDA graph that the mode asks for."""
    checks: int = 0
    """Compiled calls that were also compared with eager code, for any reason."""
    disagreements: int = 0
    """Graphs that stopped serving, because a sampled or a first real call showed them wrong."""
    reuses: int = 0
    """Those of the loads that took a trace, and the library of another entry."""


class Reporter:
    """Keeps an attachment's counters, and logs each of its warnings once."""

    def __init__(self) -> None:
        self._lock = forks.ChildSafeLock()
        # An empty counter would keep a `True` as it is, and not as 1.
        self._totals: Any = Counter(dataclasses.asdict(AttachmentStats()))
        self._topics: set[object] = set()

    @property
    def stats(self) -> AttachmentStats:
        with self._lock():
            return AttachmentStats(**self._totals)

    def add(self, **amounts: float) -> None:
        with self._lock():
            self._totals.update(amounts)

    def warn_once(self, message: str, topic: object = None) -> bool:
        """Logs the message, unless it or its topic was logged before. Returns whether it did."""
        topic = topic or message
        with self._lock():
            if topic in self._topics or len(self._topics) >= _MAX_WARNINGS:
                return False
            self._topics.add(topic)
        logger.warning("%s", message)
        return True

    def warn_eager(self, kind: str, error: WarmpipeError) -> bool:
        """Warns that a call runs eagerly. Components that share a cause get one warning."""
        topic = (kind, TooManyVariants) if isinstance(error, TooManyVariants) else str(error)
        return self.warn_once(f"{kind} runs eagerly: {with_advice(error)}", topic)


def with_advice(error: WarmpipeError) -> str:
    if not isinstance(error, ModelFault):
        return str(error)
    return (
        f"{str(error).rstrip('.')}. The cache remembers this; "
        "retry=True or `cachectl build --retry` tries again."
    )
