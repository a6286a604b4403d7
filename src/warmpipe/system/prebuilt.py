"""Keeps what every build shares, such as precompiled headers, on this machine's own disk.

Each file is named by a digest of its recipe. A JSON receipt beside it holds the file's own digest
and lists its sources, and also serves as its lock. After any error, the file is simply made again.
"""

import contextlib
import errno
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
_SPARE_BYTES = 256 << 20  # Left free, since builds and loads use the same disk.
_NAME = re.compile(r"[0-9a-f]{64}(\.json)?")


class _Receipt(msgspec.Struct):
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
        receipt = _take(kept, target) if kept else None
        if receipt:
            return list(receipt.sources)
        target.unlink(missing_ok=True)
        sources = make()
        if kept:
            _keep(target, kept, sources)
        return sources


def require_room(place: Path, size: int) -> None:
    """Raises `OSError` if `size` more bytes in that folder would leave its disk nearly full."""
    if shutil.disk_usage(place).free < size + _SPARE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(place))


def give_way() -> bool:
    """Removes the kept files if they are on the temporary folder's disk. Returns whether it did."""
    with contextlib.suppress(OSError):
        home = folder()
        if home and home.stat().st_dev == settings.temp_dir().stat().st_dev:
            return bool(prune(0))
    return False


def prune(max_age: float = math.inf, *, dry_run: bool = False) -> list[int]:
    """Removes files unused for `max_age` seconds or over the limits, and returns their sizes."""
    found = {}
    with contextlib.suppress(OSError, StoreError):
        home = folder()
        if home and is_private(home):
            found = {path: path.lstat() for path in home.iterdir() if _NAME.fullmatch(path.name)}
    total = 0
    removed = []
    for path, status in sorted(found.items(), key=lambda item: -item[1].st_mtime):
        total += status.st_size
        is_old = time.time() - status.st_mtime >= min(max_age, KEEP_SECONDS)
        if is_old or total > MAX_BYTES:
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
            home = folder()
            if home:
                home.mkdir(0o700, parents=True, exist_ok=True)
            if home and is_private(home):
                lock = stack.enter_context((home / f"{name}.json").open("ab"))
                deadline = time.monotonic() + _WAIT_SECONDS
                while file_locks.try_lock(lock.fileno()) is False and time.monotonic() < deadline:
                    time.sleep(0.05)
                kept = home / name
        yield kept


def is_private(home: Path) -> bool:
    """Whether only this user can write to the folder. Its files become code that the user runs."""
    status = home.lstat()
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not is_shared


def _take(kept: Path, target: Path) -> _Receipt | None:
    """Puts a kept file at `target` if it is current. Checks it there, where no prune removes it."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        receipt = msgspec.json.decode(kept.with_suffix(".json").read_bytes(), type=_Receipt)
        if _stamps(receipt.sources) == receipt.sources:
            _link_or_copy(kept, target)
            if _digest(target) == receipt.digest:
                os.utime(kept)
                os.utime(kept.with_suffix(".json"))
                return receipt
    return None


def _keep(made: Path, kept: Path, sources: list[str]) -> None:
    try:
        _link_or_copy(made, kept)
        receipt = _Receipt(_digest(made), _stamps(sources))
        kept.with_suffix(".json").write_bytes(msgspec.json.encode(receipt))
    except (OSError, UnicodeError):
        with contextlib.suppress(OSError):
            kept.unlink()
    prune()


def _link_or_copy(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Another file system.
        require_room(target.parent, source.stat().st_size)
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
