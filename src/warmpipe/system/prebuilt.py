"""Keeps what every build shares, such as precompiled headers, on this machine's own disk.

A file is named by a digest of how it was made. Beside it lies a record of its own digest and of
its sources, which is also its lock. Any trouble here only means that the file is made again.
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
from warmpipe.system import scratch, settings

MAX_BYTES = 1 << 30
KEEP_SECONDS = 30 * 86_400.0

_WAIT_SECONDS = 120
_NAME = re.compile(r"[0-9a-f]{64}(\.json)?")


class _Record(msgspec.Struct):
    digest: str
    sources: dict[str, tuple[int, int]]
    """The size and the time of each file that it was made from."""


def folder() -> Path | None:
    """`None` if nothing is to be kept."""
    given = settings.text("PREBUILT_DIR")
    if given is None:
        return settings.temp_dir() / f"warmpipe-prebuilt-{os.getuid()}"
    if given.lower() == "off":
        return None
    return settings.path(given, "WARMPIPE_PREBUILT_DIR").absolute()


def obtain(recipe: str, target: Path, make: Callable[[], list[str]]) -> list[str]:
    """Puts the recipe's file at `target`: the kept one, or else the one that `make` writes there.

    Both return the file's sources. Of processes that need it at once, one makes it.
    """
    with _locked(hashlib.sha256(os.fsencode(recipe)).hexdigest()) as kept:
        if kept and (record := _take(kept, target)):
            return list(record.sources)
        target.unlink(missing_ok=True)
        sources = make()
        if kept:
            with contextlib.suppress(OSError, UnicodeError):
                _share(target, kept)
                record = _Record(_digest(target), _stamps(sources))
                kept.with_suffix(".json").write_bytes(msgspec.json.encode(record))
                prune()
        return sources


def prune(max_age: float = math.inf, *, dry_run: bool = False) -> list[int]:
    """Removes what went unused for that long, or is past the limits. Returns the files' sizes."""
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
    """The place of a kept file, or `None` where there is none to be had."""
    with contextlib.ExitStack() as stack:
        kept = None
        with contextlib.suppress(OSError):
            if home := folder():
                home.mkdir(0o700, parents=True, exist_ok=True)
            if home and _is_private(home):
                lock = stack.enter_context((home / f"{name}.json").open("ab"))
                deadline = time.monotonic() + _WAIT_SECONDS
                while not scratch.try_lock(lock.fileno()) and time.monotonic() < deadline:
                    time.sleep(0.05)
                kept = home / name
        yield kept


def _is_private(home: Path) -> bool:
    """Its files end up in libraries that this user runs, so nobody else may write to it."""
    status = home.lstat()
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not is_shared


def _take(kept: Path, target: Path) -> _Record | None:
    """The digest is that of the file at `target`, which no prune can take away."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        record = msgspec.json.decode(kept.with_suffix(".json").read_bytes(), type=_Record)
        if _stamps(record.sources) == record.sources:
            _share(kept, target)
            if _digest(target) == record.digest:
                os.utime(kept)
                os.utime(kept.with_suffix(".json"))
                return record
    return None


def _share(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Another file system.
        shutil.copyfile(source, target)


def _stamps(paths: Iterable[str]) -> dict[str, tuple[int, int]]:
    found = {path: os.stat(path) for path in paths}
    return {path: (status.st_size, status.st_mtime_ns) for path, status in found.items()}


def _digest(path: Path) -> str:
    """In large reads: after each, this thread waits for Inductor to give up Python's lock."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(4 << 20):
            digest.update(chunk)
    return digest.hexdigest()
