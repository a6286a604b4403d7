"""Records of pipelines' calls, from which `cachectl plan` writes a plan."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any

import msgspec

from warmpipe.keys.encoding import canonical
from warmpipe.store.contents.tallies import MAX_BYTES, Tally, TallyFile, Times

MAX_RECORDS = 500
MAX_RECORD_BYTES = 64_000
MAX_NEEDS = 64

_BYTES_OF_ALL = MAX_BYTES * 3 // 4  # A file also names those that it replaces.


class RecordedCall(msgspec.Struct, frozen=True):
    """One kind of call, and how often it was made."""

    build: dict[str, Any]
    """The call as a `[[build]]` table of a plan."""
    obstacles: list[str]
    """The reasons why that table would not build the call's graphs."""
    shapes: list[str]
    """Digests of the shapes that its denoiser got. Two are kept, which shows that they vary."""
    times: Times
    needs: list[str] = []
    """What it asked of each component. An earlier release's record has none."""
    last: Times = 0
    """The Unix time at which it was last written."""


def _summed(records: Iterable[RecordedCall]) -> list[RecordedCall]:
    """Adds up equal records, the most used first. What passes a limit is still counted."""
    too_long = [f"its record is longer than {MAX_RECORD_BYTES} bytes"]
    too_many = [f"only {MAX_RECORDS} kinds of call are recorded"]
    kinds = defaultdict(list)
    for record in records:
        kinds[canonical([record.build, record.obstacles])].append(record)
    sums = [*map(_sum, kinds.values())]
    long = [each for each in sums if each.obstacles == too_long or _size(each) > MAX_RECORD_BYTES]
    others = {*map(id, long), *(id(each) for each in sums if each.obstacles == too_many)}
    kept = _chosen([each for each in sums if id(each) not in others])
    if long:
        kept.append(RecordedCall({}, too_long, [], sum(each.times for each in long)))
    kept.sort(key=lambda each: (-each.times, canonical([each.build, each.obstacles])))
    left_out = sum(each.times for each in sums) - sum(each.times for each in kept)
    if left_out:
        kept.append(RecordedCall({}, too_many, [], left_out))
    return kept


def _sum(equal: list[RecordedCall]) -> RecordedCall:
    shapes = {digest[:16] for each in equal for digest in each.shapes}
    return RecordedCall(
        equal[0].build,
        equal[0].obstacles,
        sorted(shapes)[:2],
        sum(each.times for each in equal),
        _within_limit({need for each in equal for need in each.needs}),
        max(each.last for each in equal),
    )


def _within_limit(needs: set[str]) -> list[str]:
    """Of too many needs, keeps each component's smallest and largest ones."""

    def sizes(need: str) -> list[int]:
        return [*map(int, re.findall("[0-9]{1,9}", need.partition("#")[0]))]

    components = defaultdict(list)
    for need in sorted(needs):
        components[need.partition("(")[0]].append(need)
    distance_from_end = {}
    for own in components.values():
        for index, need in enumerate(sorted(own, key=sizes)):
            distance_from_end[need] = min(index, len(own) - 1 - index)
    return sorted(sorted(distance_from_end, key=distance_from_end.__getitem__)[:MAX_NEEDS])


def _chosen(records: list[RecordedCall]) -> list[RecordedCall]:
    """The most used and the latest in turn, so that a new kind can gather its count."""
    most_used = sorted(records, key=lambda each: (-each.times, -each.last))
    latest = sorted(most_used, key=lambda each: -each.last)
    chosen: dict[int, RecordedCall] = {}
    room = _BYTES_OF_ALL
    for record in chain.from_iterable(zip(most_used, latest, strict=True)):
        if id(record) not in chosen:
            room -= _size(record)
            if room < 0 or len(chosen) == MAX_RECORDS:
                break
            chosen[id(record)] = record
    return [*chosen.values()]


def _size(record: RecordedCall) -> int:
    return len(canonical(record))


RECORDS = Tally("records", TallyFile[RecordedCall], _summed)
