"""Counts of look-ups and of calls, summed over every process that shares a cache."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal, Self, get_args

import msgspec
from msgspec.structs import replace

from warmpipe.store.contents.tallies import Tally, TallyFile, Times
from warmpipe.store.tree import Tree

Event = Literal["hit", "miss", "compile", "eager"]
CallOutcome = Literal["compiled", "parts", "eager", "raised"]
Verdict = Literal["agreed", "disagreed", "inconclusive"]
"""The result of comparing a compiled call with eager code."""

MAX_REASONS = 100
MAX_CALL_COUNTS = 1000

_MAX_LABEL = 200


class Count(msgspec.Struct, frozen=True):
    event: Event
    reason: str
    times: Times
    seconds: Annotated[float, msgspec.Meta(ge=0, le=2**53)]

    def repeated(self, times: int) -> Self:
        return replace(self, times=times, seconds=self.seconds * times)


class CallCount(msgspec.Struct, frozen=True):
    """How many calls of a component had one outcome, for one reason."""

    model: str
    component: str
    outcome: CallOutcome | Verdict
    reason: str
    times: Times = 0

    def repeated(self, times: int) -> Self:
        return replace(self, times=times)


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
    calls: list[CallCount] = []
    comparisons: list[CallCount] = []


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


def _summed_calls(counts: Iterable[CallCount]) -> list[CallCount]:
    """Adds up equal counts, the largest first. Past the limit, only the outcome is kept."""
    sums: Counter[CallCount] = Counter()
    for each in counts:
        model, component = each.model[:_MAX_LABEL], each.component[:_MAX_LABEL]
        kind = CallCount(model, component, each.outcome, each.reason[:80])
        if kind not in sums and len(sums) >= MAX_CALL_COUNTS:
            kind = CallCount("other", "other", each.outcome, "other")
        sums[kind] += each.times
    return [kind.repeated(times) for kind, times in sums.most_common()]


LOOKUPS = Tally("stats", TallyFile[Count], _summed)
# In a folder of their own, because an earlier release drops a file with an event that it lacks.
CALLS = Tally("calls", TallyFile[CallCount], _summed_calls)


def count(tree: Tree, event: Event, reason: str, seconds: float) -> None:
    LOOKUPS.count(tree, Count(event, reason, 1, min(max(0.0, seconds), 1e9)))


def stats(tree: Tree) -> CacheStats:
    counts, calls = LOOKUPS.total(tree), CALLS.total(tree)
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
        calls=[each for each in calls if each.outcome in get_args(CallOutcome)],
        comparisons=[each for each in calls if each.outcome in get_args(Verdict)],
    )
