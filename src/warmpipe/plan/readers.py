"""Reads the simple values in a plan. A reader raises a `ValueError` that says what to write."""

import re
from typing import Any

MAX_TEXT_LENGTH = 1024
MAX_NAMES = 100

FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("Write it as text in quotes")
    if len(value) > MAX_TEXT_LENGTH:
        raise ValueError(f"Keep it to {MAX_TEXT_LENGTH} characters")
    return value.strip()


def flag(value: Any) -> bool:
    if str(value).strip().lower() not in FLAGS:
        raise ValueError("Write true or false")
    return FLAGS[str(value).strip().lower()]


def count(value: Any, things: str, most: int) -> int:
    digits = str(value).strip()
    if not re.fullmatch(r"[0-9]{1,9}", digits) or not 1 <= int(digits) <= most:
        raise ValueError(f"Write a number of {things} from 1 to {most}")
    return int(digits)


def key(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def component_names(value: Any) -> tuple[str, ...]:
    """Reads a list of names, or one text with commas or spaces between the names."""
    items = value if isinstance(value, list) else [value]
    names = [name for item in items for name in re.split(r"[,\s]+", text(item)) if name]
    if not 0 < len(names) <= MAX_NAMES:
        raise ValueError(f'Name from 1 to {MAX_NAMES} components, or write "all"')
    if "all" in map(str.lower, names):
        return ("all",)
    return tuple(dict.fromkeys(names))
