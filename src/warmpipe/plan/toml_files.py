"""Reads a plan or a lock file, however an editor saved it, and writes their tables."""

import io
import json
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from warmpipe.errors import UsageError
from warmpipe.keys.explain import quoted, shortened
from warmpipe.plan import bounded_toml

Contents = TypeVar("Contents")


def read(
    path: Path, kind: str, limit: int, parse: Callable[[dict[str, Any]], Contents]
) -> Contents:
    """Reads a file of at most `limit` bytes. Each `UsageError`, also from `parse`, names it."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise UsageError(f"it is larger than {limit} bytes.")
        return parse(_document(_text(data)))
    except OSError as error:
        raise UsageError(f"can't read the {kind} {path}: {error.strerror}.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def table_text(name: str, table: Mapping[str, Any]) -> str:
    """One `[[name]]` table as text."""
    import tomli_w

    # The marker makes the library write the header even if the table has only tables.
    _, _, body = tomli_w.dumps({name: {"marker": 0, **table}}).split("\n", 2)
    return f"[[{name}]]\n{body}".replace("\n\n", "\n")


def _text(data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise UsageError(f"byte {error.start} is not UTF-8 or UTF-16. Save it as UTF-8.") from None


def _document(text: str) -> dict[str, Any]:
    try:
        return bounded_toml.parse(text)
    except bounded_toml.OverLimit as error:
        shown = quoted(text.split("\n")[error.line - 1])
        raise UsageError(f"line {error.line} has {error}: {shown}. Make it smaller.") from None
    except tomllib.TOMLDecodeError as error:
        cause = shortened(str(error), 200)
        raise UsageError(f"it is not TOML: {cause}. {_likely_cause(text)}") from None


def _likely_cause(text: str) -> str:
    if re.search("^(<{7}|>{7})", text, re.MULTILINE):
        return "It has the marks of a merge conflict. Resolve that, or write the file again."
    if "\N{NO-BREAK SPACE}" in text:
        return "It has no-break spaces, as text from a web page may. Type plain ones."
    if "```" in text:
        return "Remove the ``` lines."
    return 'Text goes in straight quotes, as in size = "512x512"; a Windows path in single ones.'
