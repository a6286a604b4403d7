"""Reads users' paths, and the `WARMPIPE_*` environment variables that docs/settings.md lists."""

import contextlib
import math
import os
import re
import reprlib
import tempfile
from pathlib import Path
from typing import Literal

from warmpipe.errors import StoreError, UsageError

PathLike = str | os.PathLike[str]
Jobs = int | Literal["auto"]

MAX_PATH_LENGTH = 4096
MAX_JOBS = 256

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def text(name: str) -> str | None:
    """The value of `WARMPIPE_<name>`. An empty one counts as unset."""
    return os.environ.get(f"WARMPIPE_{name}", "").strip() or None


def flag(name: str, *, default: bool = False) -> bool:
    value = (text(name) or str(default)).lower()
    if value not in _TRUE + _FALSE:
        raise UsageError(f"WARMPIPE_{name} is {value!r}. Set it to 1 or 0.")
    return value in _TRUE


def seconds(name: str, default: float) -> float:
    value = text(name)
    if value is None:
        return default
    with contextlib.suppress(ValueError):
        if 0 <= float(value) < math.inf:
            return float(value)
    raise UsageError(f"WARMPIPE_{name} is {value!r}. Set it to a number of seconds.")


def share(name: str) -> float:
    """A setting that is a fraction, such as `0.01`. It is 0 if unset."""
    value = text(name) or "0"
    with contextlib.suppress(ValueError):
        if 0 <= float(value) <= 1:
            return float(value)
    raise UsageError(f"WARMPIPE_{name} is {value!r}. Set it to a number from 0 to 1, such as 0.01.")


def checked_lock_timeout(given: float | None) -> float | None:
    if given is not None and not (isinstance(given, int | float) and given >= 0):
        raise UsageError(f"lock_timeout is {given!r}. Set it to a number of seconds.")
    return given


def jobs(given: object, *, default: Jobs, name: str = "jobs") -> Jobs:
    """How many graphs to compile at once: as given, or else as the setting says."""
    if given is None:
        given, name = text("JOBS") or default, "WARMPIPE_JOBS"
    if isinstance(given, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", given):
        given = int(given)
    if isinstance(given, str) and given.strip().lower() == "auto":
        return "auto"
    if type(given) is not int or not 1 <= given <= MAX_JOBS:
        shown = reprlib.repr(given)
        raise UsageError(f"{name} is {shown}. Set it to auto, or a number from 1 to {MAX_JOBS}.")
    return given


def items(name: str) -> list[str]:
    """The items of a comma-separated setting."""
    return [item.strip() for item in (text(name) or "").split(",") if item.strip()]


def path(given: PathLike, name: str) -> Path:
    """A path that a user gave, with `~` expanded. `name` is what messages call it."""
    written = os.fspath(given)
    if not written.strip():
        raise UsageError(f"{name} is empty. Give a path; the current folder is '.'.")
    if "\0" in written or len(written) > MAX_PATH_LENGTH:
        raise UsageError(
            f"{name} is not a path. Give at most {MAX_PATH_LENGTH} characters, none of them NUL."
        )
    if not written.startswith("~"):
        # `Path` drops the start of `./~name`, which would then read as a home folder.
        plain = Path(written)
        return plain.absolute() if str(plain).startswith("~") else plain
    try:
        return Path(written).expanduser()
    except (RuntimeError, UnicodeError):
        home = reprlib.repr(written.partition("/")[0])
        raise UsageError(
            f"{name} starts with {home}, and there is no such user or home folder. "
            "Write the whole path."
        ) from None


def cache_dir(given: PathLike | None = None) -> Path:
    if given:
        return path(given, "cache_dir").absolute()
    if setting := text("CACHE_DIR"):
        return path(setting, "WARMPIPE_CACHE_DIR").absolute()
    import platformdirs  # Imported late, so that a server that names its cache starts sooner.

    return path(platformdirs.user_cache_path("warmpipe"), "WARMPIPE_CACHE_DIR").absolute()


def temp_dir() -> Path:
    """The folder in which graphs are built and unpacked. It must allow execution."""
    try:
        return path(text("TMPDIR") or tempfile.gettempdir(), "WARMPIPE_TMPDIR").absolute()
    except FileNotFoundError as error:
        raise StoreError(
            "there is no writable temporary folder. Set WARMPIPE_TMPDIR to one."
        ) from error
