"""Parses TOML within limits. Left alone, `tomllib` takes gigabytes for one long dotted key."""

import re
import tomllib
from typing import Any

MAX_KEY_PARTS = 8
MAX_LATER_PARTS = 50_000
"""Of all keys together, after each one's second. A part takes `tomllib` a kilobyte."""
MAX_NESTING = 16
MAX_NUMBER_LENGTH = 100

# A text's closing quotes are optional, so that nothing is ever scanned twice.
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
    """TOML that holds something too large, which the message names."""

    def __init__(self, problem: str, line: int) -> None:
        super().__init__(problem)
        self.line = line


def parse(text: str) -> dict[str, Any]:
    """Raises `OverLimit` for what is past a limit, and `TOMLDecodeError` for what is no TOML."""
    if excess := _first_excess(text):
        place, problem = excess
        try:
            tomllib.loads(text[:place])
        except tomllib.TOMLDecodeError as error:
            if not str(error).endswith("(at end of document)"):
                raise  # The parser would stop before that place.
        raise OverLimit(problem, line=text.count("\n", 0, place) + 1)
    return tomllib.loads(text)


def _first_excess(text: str) -> tuple[int, str] | None:
    """Where the text first passes a limit, and how."""
    depth = parts = later_parts = start = 0
    previous = ""
    for token in _TOKEN.finditer(text):
        found = token[0]
        if token["word"]:
            parts, start = (parts + 1, start) if previous == "." else (1, token.start())
            if parts > MAX_KEY_PARTS:
                return token.start(), f"a key of more than {MAX_KEY_PARTS} dotted parts"
            later_parts += parts > 2  # A float has two.
            if later_parts > MAX_LATER_PARTS:
                return token.start(), "one dotted key too many"
            if len(found) > MAX_NUMBER_LENGTH and found[0] in "+-0123456789":
                return start, f"a number of more than {MAX_NUMBER_LENGTH} characters"
        depth += (found in "[{") - (found in "]}")
        if depth > MAX_NESTING:
            return token.start(), f"lists or tables nested more than {MAX_NESTING} deep"
        previous = found
    return None
