"""Parses TOML within limits on keys, nesting and numbers.

A limit on bytes alone is not enough: `tomllib` can take 280 MB for 16 KB of dotted keys.
"""

import re
import tomllib
from typing import Any

MAX_KEY_PARTS = 8
MAX_LATER_PARTS = 50_000
"""The limit for a whole file, not counting each key's first two parts. Each takes a kilobyte."""
MAX_NESTING = 16
MAX_NUMBER_LENGTH = 100

# A string's closing quotes are optional here, so that an unclosed one is never scanned twice.
_TOKEN = re.compile(
    r"""
      (?P<word> [A-Za-z0-9_+-]+
      | "{3} (?: [^"\\]+ | \\. | "(?!"") )* "{0,5}
      | '{3} (?: [^']+ | '(?!'') )* '{0,5}
      | " (?: [^"\\\n]+ | \\. )* "?
      | ' [^'\n]* '?
      )
    | \# [^\n]*
    | [^ \t]
    """,
    re.VERBOSE | re.DOTALL,
)


class OverLimit(Exception):
    """The TOML passes one of the limits. The message says which."""

    def __init__(self, problem: str, line: int) -> None:
        super().__init__(problem)
        self.line = line


def parse(text: str) -> dict[str, Any]:
    """Parses TOML. Raises `OverLimit` past a limit, and `TOMLDecodeError` for a syntax error."""
    if excess := _first_excess(text):
        place, problem = excess
        try:
            tomllib.loads(text[:place])
        except tomllib.TOMLDecodeError as error:
            if not str(error).endswith("(at end of document)"):
                raise  # A syntax error comes before the excess, so report that.
        raise OverLimit(problem, line=text.count("\n", 0, place) + 1)
    return tomllib.loads(text)


def _first_excess(text: str) -> tuple[int, str] | None:
    """The offset at which the text first passes a limit, and a description of that limit."""
    depth = parts = later_parts = start = 0
    previous = ""
    for token in _TOKEN.finditer(text):
        found = token[0]
        if token["word"]:
            parts, start = (parts + 1, start) if previous == "." else (1, token.start())
            if parts > MAX_KEY_PARTS:
                return token.start(), f"a key of more than {MAX_KEY_PARTS} dotted parts"
            later_parts += parts > 2  # A float looks like a key of two parts.
            if later_parts > MAX_LATER_PARTS:
                return token.start(), "one dotted key too many"
            if len(found) > MAX_NUMBER_LENGTH and found[0] in "+-0123456789":
                return start, f"a number of more than {MAX_NUMBER_LENGTH} characters"
        depth += (found in "[{") - (found in "]}")
        if depth > MAX_NESTING:
            return token.start(), f"lists or tables nested more than {MAX_NESTING} deep"
        previous = found
    return None
