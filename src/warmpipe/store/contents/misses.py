"""A cache's recent misses, which `cachectl why` shows.

They are never sent to a remote. Their texts come from keys, so they hold no path and no prompt.
"""

import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Annotated, Self

import msgspec
from msgspec.structs import replace

from warmpipe.errors import Difference
from warmpipe.keys.explain import printable, shortened
from warmpipe.store.contents.tallies import Tally, TallyFile, Times

# With texts of the lengths below, this many fit in a file even at four bytes to a character.
MAX_MISSES = 100
MAX_CAUSES = 8
KEEP_SECONDS = 30 * 86_400

_MAX_TEXT, _MAX_INPUTS = 160, 400


class Cause(msgspec.Struct, frozen=True):
    """A difference, as text."""

    field: str
    cached: str
    requested: str

    @classmethod
    def of(cls, difference: Difference) -> Self:
        return cls(*map(_short, difference))


class RecentMiss(msgspec.Struct, frozen=True):
    """One kind of miss, and how often it has happened."""

    model: str
    component: str
    inputs: str
    reason: str
    """What `cachectl stats` calls it."""
    nearest: str | None
    """The id of the entry from which it differs."""
    differences: tuple[Cause, ...]
    is_recorded: bool
    """Whether its process records the call, so that `cachectl plan` knows of it."""
    last_seen: Annotated[datetime, msgspec.Meta(tz=True)]
    times: Times = 0

    @classmethod
    def now(
        cls,
        *,
        model: str,
        component: str,
        inputs: str,
        reason: str,
        nearest: str | None,
        causes: Sequence[Difference],
        is_recorded: bool,
    ) -> Self:
        return cls(
            model=_short(model),
            component=_short(component),
            inputs=_short(inputs, _MAX_INPUTS),
            reason=_short(reason),
            nearest=nearest,
            differences=tuple(map(Cause.of, causes[:MAX_CAUSES])),
            is_recorded=is_recorded,
            # In whole seconds, so that a burst of equal misses is one event in memory.
            last_seen=datetime.fromtimestamp(int(time.time()), UTC),
        )

    def repeated(self, times: int) -> Self:
        return replace(self, times=times)


def _short(value: object, limit: int = _MAX_TEXT) -> str:
    return shortened(printable(value), limit)


def _summed(misses: Iterable[RecentMiss]) -> list[RecentMiss]:
    """Adds up equal misses, and keeps the latest. So a new kind always gets in."""
    sums: dict[RecentMiss, RecentMiss] = {}
    for miss in sorted(misses, key=lambda each: each.last_seen, reverse=True):
        kind = replace(miss, last_seen=datetime.min, times=0)
        latest = sums.get(kind, miss.repeated(0))
        sums[kind] = latest.repeated(latest.times + miss.times)
    since = time.time() - KEEP_SECONDS
    return [each for each in sums.values() if each.last_seen.timestamp() > since][:MAX_MISSES]


MISSES = Tally("misses", TallyFile[RecentMiss], _summed)
