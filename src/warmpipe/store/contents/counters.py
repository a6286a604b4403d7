"""Counts of hits and misses, summed over every process that shares a cache.

A process counts in memory, and later writes what is new as one immutable file. When there are
many files, one writer adds them up in a file that names those that it replaces.
"""

import atexit
import os
import re
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from warmpipe.errors import CorruptArtifact, WarmpipeError
from warmpipe.keys.records import canonical
from warmpipe.store import files
from warmpipe.store.layout import Layout
from warmpipe.store.locks.lock import Lock
from warmpipe.store.watchdog import Watchdog, timeout_seconds
from warmpipe.system import forks

Event = Literal["hit", "miss", "compile", "eager"]

FLUSH_SECONDS = 10.0
MAX_FILES = 32
MAX_REASONS = 100

_NAME = re.compile(r"[0-9a-f]{32}\.json")
_MAX_BYTES = 1 << 20
_MAX_MERGED = 10_000


class Count(msgspec.Struct, frozen=True):
    event: Event
    reason: str
    times: Annotated[int, msgspec.Meta(ge=0, le=2**53)]
    seconds: Annotated[float, msgspec.Meta(ge=0, le=2**53)]


class CountsFile(msgspec.Struct, frozen=True):
    counts: list[Count]
    replaces: list[str] = []


class CacheStats(msgspec.Struct, frozen=True, kw_only=True):
    """A cache's totals. These are the fields of `cachectl stats --json`."""

    hits: int
    misses: int
    compiles: int
    eager: int
    hit_rate: float | None
    seconds_saved: float
    seconds_compiling: float
    miss_reasons: dict[str, int]
    eager_reasons: dict[str, int]


def _summed(counts: Iterable[Count]) -> list[Count]:
    """Adds up the counts of each event and reason. Reasons past the limit become "other"."""
    sums: dict[tuple[Event, str], Count] = {}
    for count in counts:
        event, reason = count.event, count.reason[:80]
        if reason and (event, reason) not in sums and len(sums) >= MAX_REASONS:
            reason = "other"
        old = sums.get((event, reason), Count(event, reason, 0, 0))
        times, seconds = old.times + count.times, old.seconds + count.seconds
        sums[event, reason] = Count(event, reason, times, seconds)
    return list(sums.values())


class _Pending:
    """What this process has counted and not yet written, by cache folder."""

    def __init__(self) -> None:
        self.after_fork()
        forks.follow(self)

    def after_fork(self) -> None:
        self._guard = threading.Lock()
        self._flushing = threading.Lock()
        self._sums: dict[Path, list[Count]] = {}
        self._exiting = threading.Event()
        self._timer: threading.Thread | None = None

    def add(self, root: Path, count: Count) -> None:
        with self._guard:
            is_scheduled = bool(self._sums)
            self._sums[root] = _summed([*self._sums.get(root, ()), count])
        if is_scheduled:
            return
        timer = threading.Thread(target=self._flush_later, name="warmpipe-stats", daemon=True)
        with suppress(RuntimeError):  # Without a thread, they are written at exit.
            timer.start()
            self._timer = timer

    def flush(self) -> None:
        with self._flushing:  # This makes the exit wait for the timer's write.
            with self._guard:
                sums, self._sums = self._sums, {}
            for root, total in sums.items():
                with suppress(WarmpipeError, ValueError):
                    Watchdog(root).run(partial(_add, Layout(root), CountsFile(total)))

    def flush_at_exit(self) -> None:
        """Has the timer's thread write, because newer Pythons start no new thread at exit."""
        self._exiting.set()
        if self._timer and self._timer.is_alive():
            with suppress(WarmpipeError):
                self._timer.join(timeout_seconds())
        else:
            self.flush()

    def _flush_later(self) -> None:
        self._exiting.wait(FLUSH_SECONDS)
        self.flush()


_pending = _Pending()
atexit.register(_pending.flush_at_exit)


def count(layout: Layout, event: Event, reason: str, seconds: float) -> None:
    _pending.add(layout.root, Count(event, reason, 1, min(max(0.0, seconds), 1e9)))


def stats(layout: Layout) -> CacheStats:
    _pending.flush()
    with layout.access("read"):
        counts = _read_all(layout, None).counts
    times: Counter[str] = Counter()
    for each in counts:
        times[each.event] += each.times

    def seconds(event: Event) -> float:
        return round(sum((each.seconds for each in counts if each.event == event), 0.0), 3)

    def reasons(event: Event) -> dict[str, int]:
        found = {each.reason: each.times for each in counts if each.event == event and each.reason}
        return dict(Counter(found).most_common())

    lookups = times["hit"] + times["miss"]
    return CacheStats(
        hits=times["hit"],
        misses=times["miss"],
        compiles=times["compile"],
        eager=times["eager"],
        hit_rate=times["hit"] / lookups if lookups else None,
        seconds_saved=seconds("hit"),
        seconds_compiling=seconds("compile"),
        miss_reasons=reasons("miss"),
        eager_reasons=reasons("eager"),
    )


def _add(layout: Layout, tally: CountsFile) -> None:
    with layout.access("write to"):
        if layout.top.is_dir():  # Counting must not create a cache.
            _write(layout, tally)
            _merge(layout)


def _write(layout: Layout, tally: CountsFile) -> None:
    path = layout.stats / f"{os.urandom(16).hex()}.json"
    layout.write(path, canonical(tally), durable=bool(tally.replaces))


def _merge(layout: Layout) -> None:
    if len(_names(layout)) <= MAX_FILES:
        return
    with Lock(layout, "stats").held("adding up statistics", timeout=0):
        total = _read_all(layout, _MAX_MERGED)
        _write(layout, total)
        for name in total.replaces:
            files.remove(layout.stats / name)


def _read_all(layout: Layout, limit: int | None) -> CountsFile:
    """Adds up the files of counts. The result names those that it would replace."""
    tallies: dict[str, CountsFile] = {}
    for _ in range(5):  # A file that vanishes has been merged into one that we haven't listed.
        names = _names(layout)[:limit]
        tallies = {name: tally for name in names if (tally := _read(layout.stats / name))}
        if len(tallies) == len(names):
            break
    replaced = {name for tally in tallies.values() for name in tally.replaces}
    live = (tally for name, tally in tallies.items() if name not in replaced)
    return CountsFile(_summed(each for tally in live for each in tally.counts), list(tallies))


def _read(path: Path) -> CountsFile | None:
    try:
        return msgspec.json.decode(files.read(path, _MAX_BYTES), type=CountsFile)
    except FileNotFoundError:
        return None
    except (CorruptArtifact, ValueError, RecursionError):
        return CountsFile([])


def _names(layout: Layout) -> list[str]:
    layout.refresh(layout.stats)
    return [child.name for child in files.children(layout.stats, _NAME)]
