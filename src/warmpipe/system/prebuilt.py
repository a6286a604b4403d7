"""Keeps what every build shares, such as precompiled headers, on this machine's own disk.

Each file is named by a digest of its recipe. A JSON record beside it holds the file's own digest
and lists its sources, and also serves as its lock. After any error, the file is simply made again.
"""

import contextlib
import hashlib
import math
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from warmpipe.errors import StoreError
from warmpipe.system import file_locks, settings

MAX_BYTES = 1 << 30
KEEP_SECONDS = 30 * 86_400.0

_WAIT_SECONDS = 120
_NAME = re.compile(r"[0-9a-f]{64}(\.json)?")


class _Record(msgspec.Struct):
    digest: str
    sources: dict[str, tuple[int, int]]
    """The size and modification time of each file that it was made from."""


def folder() -> Path | None:
    """The folder for kept files, or `None` if keeping them is turned off."""
    given = settings.text("PREBUILT_DIR")
    if given is None:
        return settings.temp_dir() / f"warmpipe-prebuilt-{os.getuid()}"
    if given.lower() == "off":
        return None
    return settings.path(given, "WARMPIPE_PREBUILT_DIR").absolute()


def obtain(recipe: str, target: Path, make: Callable[[], list[str]]) -> list[str]:
    """Puts the recipe's file at `target`, and returns the paths of its sources.

    Unless a valid copy is kept, `make` must write `target` and return those paths. If several
    processes need the file at once, one makes it while the others wait.
    """
    with _locked(hashlib.sha256(os.fsencode(recipe)).hexdigest()) as kept:
        if kept and (record := _take(kept, target)):
            return list(record.sources)
        target.unlink(missing_ok=True)
        sources = make()
        if kept:
            with contextlib.suppress(OSError, UnicodeError):
                _link_or_copy(target, kept)
                record = _Record(_digest(target), _stamps(sources))
                kept.with_suffix(".json").write_bytes(msgspec.json.encode(record))
                prune()
        return sources


def prune(max_age: float = math.inf, *, dry_run: bool = False) -> list[int]:
    """Removes files unused for `max_age` seconds or over the limits, and returns their sizes."""
    found, removed = {}, []
    with contextlib.suppress(OSError, StoreError):
        if (home := folder()) and _is_private(home):
            found = {path: path.lstat() for path in home.iterdir() if _NAME.fullmatch(path.name)}
    total = 0
    for path, status in sorted(found.items(), key=lambda item: -item[1].st_mtime):
        total += status.st_size
        if total > MAX_BYTES or time.time() - status.st_mtime >= min(max_age, KEEP_SECONDS):
            with contextlib.suppress(OSError):
                if not dry_run:
                    path.unlink()
                removed.append(status.st_size)
    return removed


@contextlib.contextmanager
def _locked(name: str) -> Iterator[Path | None]:
    """Locks a kept file and yields its path. Yields `None` if the folder can't be used."""
    with contextlib.ExitStack() as stack:
        kept = None
        with contextlib.suppress(OSError):
            if home := folder():
                home.mkdir(0o700, parents=True, exist_ok=True)
            if home and _is_private(home):
                lock = stack.enter_context((home / f"{name}.json").open("ab"))
                deadline = time.monotonic() + _WAIT_SECONDS
                while not file_locks.try_lock(lock.fileno()) and time.monotonic() < deadline:
                    time.sleep(0.05)
                kept = home / name
        yield kept


def _is_private(home: Path) -> bool:
    """Whether only this user can write to the folder. Its files become code that the user runs."""
    status = home.lstat()
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not is_shared


def _take(kept: Path, target: Path) -> _Record | None:
    """Puts a kept file at `target` if it is current. Checks it there, where no prune removes it."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        record = msgspec.json.decode(kept.with_suffix(".json").read_bytes(), type=_Record)
        if _stamps(record.sources) == record.sources:
            _link_or_copy(kept, target)
            if _digest(target) == record.digest:
                os.utime(kept)
                os.utime(kept.with_suffix(".json"))
                return record
    return None


def _link_or_copy(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Another file system.
        shutil.copyfile(source, target)


def _stamps(paths: Iterable[str]) -> dict[str, tuple[int, int]]:
    found = {path: os.stat(path) for path in paths}
    return {path: (status.st_size, status.st_mtime_ns) for path, status in found.items()}


def _digest(path: Path) -> str:
    """Hashes a file in large reads, since after each one this thread must wait for the GIL."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(4 << 20):
            digest.update(chunk)
    return digest.hexdigest()
