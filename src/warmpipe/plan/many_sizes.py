"""Joins the records that differ only in their sizes into one table with a dynamic graph."""

import math
import re
from collections import defaultdict
from typing import Any

from warmpipe.keys.encoding import canonical
from warmpipe.store.contents.recorded_calls import RecordedCall

MOST_EXACT_SIZES = 4

# A UNet takes another path unless each of its levels can halve a side.
_ALIGNMENT = 64
_BLANK = re.compile(rb"blank ([0-9]{1,9}x[0-9]{1,9})")


def joined(records: list[RecordedCall]) -> list[RecordedCall]:
    """The records, the most used first. A joined one has the `shapes` of all its parts."""
    groups = defaultdict(list)
    for index, record in enumerate(records):
        is_alone = record.obstacles or isinstance(record.build.get("dynamic"), dict)
        rest = {k: v for k, v in record.build.items() if k not in ("size", "batch", "dynamic")}
        groups[index if is_alone else _BLANK.sub(b"blank", canonical(rest))].append(record)
    found = []
    for group in groups.values():
        shapes = {digest for each in group for digest in each.shapes[:1]}
        if len(shapes) > MOST_EXACT_SIZES:
            found.append(_as_one(group, sorted(shapes)))
        else:
            found += group
    return sorted(found, key=lambda record: -record.times)


def _as_one(group: list[RecordedCall], shapes: list[str]) -> RecordedCall:
    build = group[0].build | {"dynamic": _ranges([each.build for each in group]) or True}
    needs = sorted({need for each in group for need in each.needs})
    times, last = sum(each.times for each in group), max(each.last for each in group)
    return RecordedCall(build, [], shapes, times, needs, last)


def _ranges(tables: list[dict[str, Any]]) -> dict[str, list[int]] | None:
    """`None` if one graph may not cover the sizes. The needs then get as many as it takes."""
    sizes = [*map(_size, tables)]
    if any(side % _ALIGNMENT for size in sizes for side in size):
        return None
    values = {"batch": [int(table.get("batch", 1)) for table in tables]}
    if all(sizes):
        values |= {"width": [size[0] for size in sizes], "height": [size[1] for size in sizes]}
    elif any(sizes):  # The others have the pipeline's usual size, which is not known here.
        return None
    return {
        name: [min(them), max(them), math.gcd(*(each - min(them) for each in them))]
        for name, them in values.items()
        if min(them) < max(them)
    }


def _size(table: dict[str, Any]) -> list[int]:
    """The width and the height, which may be those of the picture that the call starts from."""
    blank = _BLANK.search(canonical(table.get("call", {})))
    written = table.get("size") or (blank[1].decode() if blank else "")
    sides = re.fullmatch("([0-9]+)x([0-9]+)", str(written))
    return [*map(int, sides.groups())] if sides else []
