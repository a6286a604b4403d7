"""Sums that every process which shares a cache adds to.

A process counts in memory, and later writes what is new as one immutable file. When there are
many files, one writer adds them up in a file that names those that it replaces.
"""

import errno
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Generic, Protocol, TypeVar

import msgspec

from warmpipe.errors import CorruptArtifact, StoreError, WarmpipeError
from warmpipe.keys.encoding import canonical
from warmpipe.store import files, watchdog
from warmpipe.store.locks.lock import Lock
from warmpipe.store.log import Log, Pace, log_for
from warmpipe.store.tree import Tree

MAX_FILES = 32
MAX_BYTES = 2 << 20
FILE_NAME = re.compile(r"[0-9a-f]{32}\.json")
PACE = Pace(first=10, longest=10, after_failure=60)

_MAX_MERGED = 10_000
_MAX_LISTINGS = 100  # Each call of a fleet adds a file, so one merge may follow another.

Times = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Row = TypeVar("Row")
_Row_co = TypeVar("_Row_co", covariant=True)

logger = logging.getLogger("warmpipe")


class Counted(Hashable, Protocol[_Row_co]):
    """An event."""

    def repeated(self, times: int) -> _Row_co:
        """The row which says that the event happened so many times."""


class TallyFile(msgspec.Struct, Generic[Row], frozen=True):
    counts: list[Row]
    replaces: list[str] = []


@dataclass(frozen=True)
class Tally(Generic[Row]):
    """One folder of such files."""

    folder: str
    file_type: type[TallyFile[Row]]
    summed: Callable[[Iterable[Row]], list[Row]]
    """Adds up equal rows, and keeps their number within a limit."""

    def count(self, tree: Tree, event: Counted[Row]) -> None:
        """Counts an event. It touches no file."""
        self._log(tree).count(event)

    def keep(self, tree: Tree, event: Counted[Row]) -> None:
        """Counts an event, and writes it at once, unless the cache fails or hangs."""
        self._log(tree).keep(event)

    def total(self, tree: Tree) -> list[Row]:
        self._log(tree).flush()
        with tree.access("read"):
            return self._read_all(tree, None).counts

    def rows_of(self, events: Mapping[Counted[Row], int]) -> list[Row]:
        return self.summed(event.repeated(times) for event, times in events.items())

    def sum_of(self, contents: Mapping[str, bytes]) -> list[Row]:
        """Adds up files, by name. One that is malformed, or that another replaces, is skipped."""
        tallies = {name: self._decoded(data) for name, data in contents.items()}
        replaced = {name for tally in tallies.values() for name in tally.replaces}
        live = (tally for name, tally in tallies.items() if name not in replaced)
        return self.summed(row for tally in live for row in tally.counts)

    def _log(self, tree: Tree) -> Log:
        def make() -> Log:
            return Log(partial(self._add, tree), PACE, watchdog.timeout_seconds())

        return log_for((self.folder, tree.root), make)

    def _add(self, tree: Tree, events: Counter[Any]) -> bool:
        if watchdog.is_hung(tree.root):
            return False
        try:
            with tree.access("write to"):
                if not tree.top.is_dir():  # Counting must not create a cache.
                    return True
                self._write(tree, TallyFile(self.rows_of(events)))
        except StoreError as error:
            # A cache that this user may only read is no reason to warn.
            if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                _warn_of_full_disk(tree.root)
            return False
        with suppress(WarmpipeError, OSError):  # A later write merges them.
            self._merge(tree)
        return True

    def _merge(self, tree: Tree) -> None:
        if len(self._names(tree)) <= MAX_FILES:
            return
        with Lock(tree, self.folder).held("adding up statistics", timeout=0):
            total = self._read_all(tree, _MAX_MERGED)
            self._write(tree, total)
            for name in total.replaces:
                files.remove(tree.top / self.folder / name)

    def _write(self, tree: Tree, tally: TallyFile[Row]) -> None:
        path = tree.top / self.folder / f"{os.urandom(16).hex()}.json"
        tree.write(path, canonical(tally), durable=bool(tally.replaces))

    def _read_all(self, tree: Tree, limit: int | None) -> TallyFile[Row]:
        """Adds up the files. The result names those that it would replace."""
        folder, contents = tree.top / self.folder, dict[str, bytes]()
        # A file that vanishes has been merged into one that we haven't listed.
        for _ in range(_MAX_LISTINGS):
            names = self._names(tree)[:limit]
            contents = {n: data for n in names if (data := _read(folder / n)) is not None}
            if len(contents) == len(names):
                break
        return TallyFile(self.sum_of(contents), list(contents))

    def _decoded(self, data: bytes) -> TallyFile[Row]:
        try:
            return msgspec.json.decode(data, type=self.file_type)
        except (ValueError, RecursionError):
            return TallyFile([])

    def _names(self, tree: Tree) -> list[str]:
        folder = tree.top / self.folder
        tree.refresh(folder)
        return [child.name for child in files.children(folder, FILE_NAME)]


@cache
def _warn_of_full_disk(root: Path) -> None:
    logger.warning(
        "the disk of the cache %s is full, so its statistics and records of calls wait in memory. "
        "Free some space with `cachectl prune`.",
        root,
    )


def _read(path: Path) -> bytes | None:
    try:
        return files.read(path, MAX_BYTES)
    except FileNotFoundError:
        return None
    except CorruptArtifact:
        return b""
