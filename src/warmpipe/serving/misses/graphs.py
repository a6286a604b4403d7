"""The table of what an attachment knows about each call signature."""

import copy
import math
import time
from dataclasses import dataclass
from typing import TypeVar

from warmpipe.errors import WarmpipeError
from warmpipe.graph.call import Call, Signature
from warmpipe.graph.errors import OutOfMemory
from warmpipe.graph.runtime.runner import Runner
from warmpipe.keys import conditions
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Found
from warmpipe.system import forks

# Sizes and numbers may differ in every request, and each leaves a refusal.
_MAX_SIGNATURES = 4096
_MAX_REFUSALS_OF_A_SIGNATURE = 64


@dataclass(eq=False)
class Ready:
    """A loaded graph. It serves the calls of its signature that meet its conditions."""

    entry: Found
    runner: Runner
    failure: "Failed | None" = None
    """Why its last run failed. It is not run again before that expires."""


@dataclass(eq=False)
class Divided:
    """The module is served in parts, for the calls of its signature that meet the conditions."""

    entry: Found
    reason: str


@dataclass(eq=False)
class Building:
    """A build in the background."""

    key: Key | None = None
    """What the graph will serve. That is known once the call is traced."""


@dataclass(eq=False)
class Missing:
    """A miss for these numbers. Another machine may add the graph, so this expires."""

    error: WarmpipeError
    numbers: tuple[float, ...]
    until: float


@dataclass(eq=False)
class Failed:
    """A failure to build or load the graph for these numbers."""

    error: WarmpipeError
    numbers: tuple[float, ...] | None
    key: Key | None = None
    """What the graph would have served, where the call got as far as being traced."""
    until: float = math.inf
    """When it is worth another try."""


Row = Ready | Divided | Building | Missing | Failed
_Kind = TypeVar("_Kind", Ready, Divided, Building, Missing, Failed)
_Entry = TypeVar("_Entry", Ready, Divided)


class GraphTable:
    """Rows by signature. Reading takes no lock. No row holds a module or a weight."""

    def __init__(self) -> None:
        self._rows: dict[Signature, tuple[Row, ...]] = {}
        self.lock = forks.ChildSafeLock()
        forks.follow(self)

    def ready_for(self, call: Call) -> Ready | None:
        return self.entry_for(call, Ready)

    def entry_for(self, call: Call, kind: type[_Entry]) -> _Entry | None:
        for row in self._rows.get(call.signature, ()):
            if isinstance(row, kind):
                needed = row.entry.manifest.key.call.conditions
                values = call.request.variables if needed else {}
                if all(conditions.holds(condition, values) for condition in needed):
                    return row
        return None

    def refusal_for(self, call: Call) -> WarmpipeError | None:
        """Why the same call had no graph, while that still stands."""
        for row in self.rows(Missing, call.signature) + self.rows(Failed, call.signature):
            applies = row.numbers == call.steady_numbers or isinstance(row.error, OutOfMemory)
            if applies and time.monotonic() < row.until:
                return copy.copy(row.error)
        return None

    def rows(self, kind: type[_Kind], signature: Signature | None = None) -> list[_Kind]:
        """The rows of one kind, for one signature or for all."""
        groups = [self._rows.get(signature, ())] if signature else list(self._rows.values())
        return [row for group in groups for row in group if isinstance(row, kind)]

    def add(self, signature: Signature, row: Row) -> None:
        with self.lock():
            if len(self._rows) >= _MAX_SIGNATURES and isinstance(row, Missing | Failed):
                trimmed = ((each, _trimmed(rows, 0)) for each, rows in self._rows.items())
                self._rows = {each: rows for each, rows in trimmed if rows}
            rows = (row, *self._rows.get(signature, ()))
            self._rows[signature] = _trimmed(rows, _MAX_REFUSALS_OF_A_SIGNATURE)

    def remove(self, signature: Signature, row: Row) -> None:
        with self.lock():
            self._rows[signature] = tuple(r for r in self._rows.get(signature, ()) if r is not row)

    def clear(self) -> None:
        self._rows = {}

    def after_fork(self) -> None:
        """Forgets the builds that had no thread of their own yet."""
        for signature, rows in self._rows.items():
            kept = (row for row in rows if not isinstance(row, Building) or row.key)
            self._rows[signature] = tuple(kept)


def _trimmed(rows: tuple[Row, ...], most: int) -> tuple[Row, ...]:
    """Leaves out all refusals but the newest."""
    dropped = [row for row in rows if isinstance(row, Missing | Failed)][most:]
    return tuple(row for row in rows if row not in dropped)
