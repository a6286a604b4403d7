"""Names a set of submodules by a few patterns, such as `*.to_q`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator


def covering(chosen: Collection[str], paths: Iterable[str]) -> list[str]:
    """Patterns that match exactly the chosen ones among the paths. `*` stands for any text."""
    by_last_name = defaultdict(list)
    for path in paths:
        by_last_name[path.rpartition(".")[2]].append(path)
    wanted, covered, too_wide = set(chosen), set[str](), set[tuple[str, str]]()
    found = []
    for path in chosen:
        if path in covered:
            continue
        for start, end in _widest_first(path):
            if (start, end) in too_wide:
                continue
            rivals = by_last_name[path.rpartition(".")[2]]
            matches = {each for each in rivals if _fits(each, start, end)}
            if matches <= wanted:
                found.append(f"{start}*{end}")
                covered |= matches
                break
            too_wide.add((start, end))
        else:
            found.append(path)
    return found


def _fits(path: str, start: str, end: str) -> bool:
    return path.startswith(start) and path.removeprefix(start).endswith(end)


def _widest_first(path: str) -> Iterator[tuple[str, str]]:
    """The starts and ends of the path that leave at least one name between them."""
    names = path.split(".")
    for kept in range(1, len(names)):
        for leading in range(kept):
            start = "".join(f"{name}." for name in names[:leading])
            yield start, "".join(f".{name}" for name in names[leading - kept :])
