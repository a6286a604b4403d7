"""Chooses and orders entries, by text such as `torch_version<2.13` and `size:desc`."""

import operator
import re
import time
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from warmpipe.errors import UsageError
from warmpipe.keys.entry import Entry
from warmpipe.keys.explain import quoted, shortened, suggestion
from warmpipe.store.units import parse_age, parse_size

Predicate = Callable[[Entry], bool]

_FIELDS = [name for name in Entry.__struct_fields__ if name != "inputs"]
_VERSIONS = {name: f"{name}_version" for name in ("torch", "diffusers", "peft")}
_ALIASES = {"size": "size_bytes", "accessed": "last_used", **_VERSIONS}
_COUNTS = ("width", "height", "frames", "batch")
_DIGESTS = ("id", "content")
_DTYPES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_NEWEST_OR_LARGEST_FIRST = ("size_bytes", "created", "last_used")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_PIXELS = re.compile(r"([0-9]{1,9})\s*[xX\N{MULTIPLICATION SIGN}*]\s*([0-9]{1,9})")
_FILTER = re.compile(r"([\w-]+)\s*(<=|>=|!=|==|=|<|>)\s*([^\s<>=].*)")


def parse_filters(texts: Iterable[str]) -> Predicate:
    """Returns a function that tells whether an entry passes all the filters."""
    tests = [_parse_filter(text) for text in ([texts] if isinstance(texts, str) else texts)]
    return lambda entry: all(test(entry) for test in tests)


def parse_sort(text: str) -> Callable[[Iterable[Entry]], list[Entry]]:
    """Reads an order: `FIELD`, `FIELD:asc` or `FIELD:desc`."""
    name, _, order = (part.strip() for part in text.lower().partition(":"))
    field = _field(name)
    if order not in ("", "asc", "desc"):
        raise UsageError(
            f"{quoted(text)} is not an order. Write it like size, size:asc or model:desc."
        )
    descending = order == "desc" if order else field in _NEWEST_OR_LARGEST_FIRST

    def rank(entry: Entry) -> tuple[Any, str]:
        value = getattr(entry, field)
        if field in _VERSIONS.values():
            value = _release(value or "")
        elif field in _COUNTS:
            value = value or 0
        elif field in ("force_upcast", "guidance", "lora"):
            value = str(value)
        return value, entry.id

    return lambda entries: sorted(entries, key=rank, reverse=descending)


def fields_tested(texts: Iterable[str]) -> set[str]:
    return {_split(text)[0] for text in texts}


def models_named(texts: Iterable[str]) -> list[str]:
    parts = map(_split, texts)
    return [value for field, sign, value in parts if field == "model" and sign in ("=", "==")]


def _parse_filter(text: str) -> Predicate:
    field, sign, wanted = _split(text)
    if field == "size_bytes" and (sides := _PIXELS.fullmatch(wanted)):  # As `build --size` has it.
        if sign not in ("=", "=="):
            raise UsageError(
                f"a size in pixels is compared with =. Or write 'width{sign}{sides[1]}'."
            )
        return lambda entry: (entry.width, entry.height) == (int(sides[1]), int(sides[2]))
    test = _test(field, "=" if sign in ("==", "!=") else sign, wanted)

    def passes(entry: Entry) -> bool:
        value = getattr(entry, field)
        # No filter matches what is not known, or the version of a library that is not used.
        if value is None and field in (*_VERSIONS.values(), *_COUNTS, "guidance", "lora"):
            return False
        return test(value) != (sign == "!=")

    return passes


def _split(text: str) -> tuple[str, str, str]:
    match = _FILTER.fullmatch(text.strip())
    if not match:
        raise UsageError(
            f"{quoted(text)} is not a filter. Write it like dtype=float16, 'size>10MB' "
            "or 'torch_version<2.13'."
        )
    return _field(match[1]), match[2], match[3]


def _test(field: str, sign: str, wanted: str) -> Callable[[Any], bool]:
    compare = _COMPARISONS[sign]
    if field == "size_bytes":
        size = parse_size(wanted)
        return lambda value: compare(value, size)
    if field in _COUNTS:
        if not re.fullmatch(r"[0-9]{1,9}", wanted):
            raise UsageError(f"{field} is a whole number, not {quoted(wanted)}.")
        return lambda value: compare(value, int(wanted))
    if field in ("created", "last_used"):
        if sign == "=":
            raise UsageError(f"{field} is compared with an age, as in '{field}>30d'.")
        age, now = parse_age(wanted), time.time()
        return lambda value: compare(now - value.timestamp(), age)
    if field in _VERSIONS.values() and re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})*", wanted):
        release = _release(wanted)
        return lambda value: compare(_release(value)[: len(release)], release)
    if sign != "=":
        raise UsageError(f"{field} can't be compared with {sign}{shortened(wanted)}. Use = or !=.")
    if field in ("pinned", "force_upcast", "dynamic", "guidance"):
        if wanted.lower() not in _TRUTHS:
            raise UsageError(f"{field} is true or false, not {quoted(wanted)}.")
        return lambda value: bool(value) == _TRUTHS[wanted.lower()]
    if field in _DIGESTS and "," in wanted:
        starts = tuple(filter(None, map(str.strip, wanted.lower().split(","))))
        return lambda value: value.startswith(starts)
    pattern = _pattern(field, wanted.lower())
    return lambda value: value == wanted or fnmatchcase(value.lower(), pattern)


def _pattern(field: str, wanted: str) -> str:
    if field == "dtype":
        return _DTYPES.get(wanted, wanted.removeprefix("torch."))
    is_short_commit = field == "revision" and re.fullmatch("[0-9a-f]{7,}", wanted)
    return f"{wanted}*" if field in _DIGESTS or is_short_commit else wanted


def _field(text: str) -> str:
    name = text.lower().replace("-", "_")
    name = _ALIASES.get(name, name)
    if name in _FIELDS:
        return name
    advice = suggestion(name, [*_FIELDS, *_ALIASES]) or f"Use one of {', '.join(_FIELDS)}."
    raise UsageError(f"entries have no field {quoted(text)}. {advice}")


def _release(version: str) -> list[int]:
    """A version's numbers: `2.13.0+cpu` is `[2, 13, 0]`."""
    numbers = re.split(r"[^0-9.]", version, maxsplit=1)[0]
    return [int(part[:9]) for part in numbers.split(".") if part]
