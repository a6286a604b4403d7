"""Records of pipelines' calls, from which `cachectl plan` writes a plan."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from warmpipe.keys.encoding import canonical
from warmpipe.store.contents.tallies import Tally, TallyFile, Times

MAX_RECORDS = 500
MAX_RECORD_BYTES = 2000


class RecordedCall(msgspec.Struct, frozen=True):
    """One kind of call, and how often it was made."""

    build: dict[str, Any]
    """The call as a `[[build]]` table of a plan."""
    obstacles: list[str]
    """The reasons why that table would not build the call's graphs."""
    shapes: list[str]
    """Digests of the shapes that its denoiser got. Two are kept, which shows that they vary."""
    times: Times


def _summed(records: Iterable[RecordedCall]) -> list[RecordedCall]:
    """Adds up equal records, the most used first. What passes a limit is still counted."""
    too_long = canonical([{}, [f"its record is longer than {MAX_RECORD_BYTES} bytes"]])
    too_many = canonical([{}, [f"only the {MAX_RECORDS} most used kinds of call are recorded"]])
    times: Counter[bytes] = Counter()
    shapes: defaultdict[bytes, set[str]] = defaultdict(set)
    for record in records:
        kind = canonical([record.build, record.obstacles])
        kind = kind if len(kind) <= MAX_RECORD_BYTES else too_long
        times[kind] += record.times
        shapes[kind].update(digest[:16] for digest in record.shapes)
    left_out = times.pop(too_many, 0)
    ranked = sorted(times.items(), key=lambda pair: (-pair[1], pair[0]))
    left_out += sum(count for _, count in ranked[MAX_RECORDS:])
    kept = ranked[:MAX_RECORDS] + ([(too_many, left_out)] if left_out else [])
    found = []
    for kind, count in kept:
        build, obstacles = msgspec.json.decode(kind)
        found.append(RecordedCall(build, obstacles, sorted(shapes[kind])[:2], count))
    return found


RECORDS = Tally("records", TallyFile[RecordedCall], _summed)
