"""Reads a plan file, however an editor saved it."""

import io
import json
import tomllib
from pathlib import Path

from warmpipe.errors import UsageError
from warmpipe.integrations.job import Job
from warmpipe.keys.explain import quoted, shortened, suggestion
from warmpipe.plan import bounded_toml
from warmpipe.plan.jobs import MAX_JOBS, expand

MAX_PLAN_BYTES = 1 << 20


def read_plan(path: Path) -> list[Job]:
    try:
        with path.open("rb") as file:
            return _jobs(_text(file.read(MAX_PLAN_BYTES + 1)), path.parent)
    except OSError as error:
        raise UsageError(f"can't read the plan {path}: {error.strerror}.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _text(data: bytes) -> str:
    if len(data) > MAX_PLAN_BYTES:
        raise UsageError(f"it is larger than {MAX_PLAN_BYTES} bytes.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise UsageError(f"byte {error.start} is not UTF-8 or UTF-16. Save it as UTF-8.") from None


def _jobs(text: str, folder: Path) -> list[Job]:
    try:
        plan = bounded_toml.parse(text)
    except bounded_toml.OverLimit as error:
        shown = quoted(text.split("\n")[error.line - 1])
        raise UsageError(f"line {error.line} has {error}: {shown}. Make it smaller.") from None
    except tomllib.TOMLDecodeError as error:
        cause = shortened(str(error), 200)
        raise UsageError(f"it is not TOML: {cause}. {_likely_cause(text)}") from None
    for name in plan.keys() - {"build"}:
        hint = suggestion(name.lower(), ["build"]) or "Keys go under a [[build]] line."
        raise UsageError(f"there is no top-level key {quoted(name)}. {hint}")
    tables = plan.get("build", [])
    tables = tables if isinstance(tables, list) else [tables]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise UsageError("it has no [[build]] table.")
    jobs: list[Job] = []
    for number, table in enumerate(tables, 1):
        try:
            jobs += expand(table, folder)
        except UsageError as error:
            raise UsageError(f"[[build]] {number}: {error}") from None
        if len(jobs) > MAX_JOBS:
            raise UsageError(f"it has more than {MAX_JOBS} combinations. Try dynamic = true.")
    return jobs


def _likely_cause(text: str) -> str:
    if "\N{NO-BREAK SPACE}" in text:
        return "It has no-break spaces, as text from a web page may. Type plain ones."
    if "```" in text:
        return "Remove the ``` lines."
    return 'Text goes in straight quotes, as in size = "512x512"; a Windows path in single ones.'
