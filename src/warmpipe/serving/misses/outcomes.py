"""The four things that a call can resolve to. None of them holds a module or a weight."""

from dataclasses import dataclass

from warmpipe.errors import WarmpipeError
from warmpipe.graph.runtime.runner import Runner
from warmpipe.keys.manifest import Found


@dataclass(eq=False)
class Ready:
    """A loaded graph serves the call."""

    entry: Found
    runner: Runner


@dataclass(eq=False)
class InParts:
    """The module has no graph of its own. Its Python code runs, and its parts get graphs."""

    reason: WarmpipeError
    entry: Found | None = None
    """The cache entry that tells other processes so, if it took a build to find out."""


class Pending:
    """Another thread is building the graph. Until it is done, the call runs eagerly."""


@dataclass(eq=False)
class Refused:
    """There is no graph. The call runs eagerly or raises, as `on_miss` says."""

    reason: WarmpipeError
    cause: BaseException | None = None
    """Kept only if the call is about to raise, because a traceback holds the module."""


Outcome = Ready | InParts | Pending | Refused
