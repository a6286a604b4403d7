"""Parses and formats sizes such as `10GB` and ages such as `2 weeks`."""

import math
import re
from datetime import timedelta

from warmpipe.errors import UsageError

_AMOUNT = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})\s*([a-z]*)\s*")

_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}

_DAY = 86_400
_PERIODS = {
    ("year", "y", "yr"): 365 * _DAY,
    ("month", "mo"): 30 * _DAY,
    ("week", "w", "wk"): 7 * _DAY,
    ("day", "d"): _DAY,
    ("hour", "h", "hr"): 3600,
    ("minute", "m", "min"): 60,
    ("second", "s", "sec"): 1,
}
_SECONDS = {
    spelling: seconds
    for names, seconds in _PERIODS.items()
    for name in names
    for spelling in (name, f"{name}s" if len(name) > 1 else name)
}


def parse_size(size: int | str) -> int:
    """Returns bytes. `GB` and `G` are powers of 1000; `GiB` and `Gi` are powers of 1024."""
    amount = _amount(str(size), _BYTES)
    if amount is None:
        raise UsageError(f"{size!r} is not a size. Write it like 500MB, 10GB or 1.5GiB.")
    return round(amount)


def parse_age(age: float | str | timedelta) -> float:
    """Returns seconds. Text needs a unit, since a bare `30` could mean seconds or days."""
    if isinstance(age, str):
        amount = _amount(age, _SECONDS)
    else:
        amount = age.total_seconds() if isinstance(age, timedelta) else age
    if amount is None or not 0 <= amount < math.inf:
        raise UsageError(f"{age!r} is not an age. Write it like 12h, 30d or '2 weeks'.")
    return amount


def format_size(size: float) -> str:
    if size < 1000:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB", "TB"):  # noqa: B007
        size /= 1000
        if size < 999.95:
            break
    return f"{size:.1f} {unit}"


def format_duration(seconds: float) -> str:
    """A time in the largest unit that fits twice, such as `45 seconds` or `3 days`."""
    for names, length in _PERIODS.items():
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {names[0]}s"
    return "1 second" if seconds >= 1 else "0 seconds"


def _amount(text: str, units: dict[str, int]) -> float | None:
    match = _AMOUNT.fullmatch(text.lower())
    if not match or match[2] not in units:
        return None
    return float(match[1]) * units[match[2]]
