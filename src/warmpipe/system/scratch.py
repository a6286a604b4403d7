"""Private temporary folders. They are removed at exit, or by a later build after a crash."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
import time
import weakref
from pathlib import Path

# A server imports this file at its start. It may be unable to import filelock at its first lock:
# after it has given up root, or with filelock 3.30, while it exits.
import filelock  # noqa: F401

from warmpipe.errors import StoreError
from warmpipe.system import forks, settings
from warmpipe.system.file_locks import try_lock

_PREFIX = "warmpipe-scratch-"
_UNCLAIMED_SECONDS = 60  # A new folder may take this long to get its lock.
_LOADER_TOKEN = re.compile(r"\$\{?(ORIGIN|LIB|PLATFORM)\b\}?")
_NO_SPACE = os.strerror(errno.ENOSPC)
_NO_ROOM = (_NO_SPACE, os.strerror(errno.EDQUOT))
_FULL_BYTES = 1 << 20  # A disk with less than this free counts as full.

# filelock's own fork hook stops threads that use it, as a trace does when it imports Inductor.
forks.wait_before_other_hooks()


class NoRoom(StoreError):
    """The temporary folder's disk, or the user's quota on it, is full."""


class Scratch:
    """A temporary folder. Its process holds a lock on it, to show that it is still in use."""

    def __init__(self) -> None:
        parent = settings.temp_dir()
        if token := _LOADER_TOKEN.search(str(parent)):
            raise unusable(f"the system's loader would replace {token[0]} in its path")
        try:
            parent.mkdir(parents=True, exist_ok=True)
            if os.statvfs(parent).f_flag & os.ST_NOEXEC:
                raise unusable("it is mounted noexec")
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise unusable(error) from error
        try_lock(descriptor)
        self.remove = weakref.finalize(self, _remove, self.path, descriptor, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


def unusable(cause: object) -> StoreError:
    """The error to raise when the temporary folder can't be used."""
    reason = getattr(cause, "strerror", None) or cause
    kind = NoRoom if reason in _NO_ROOM else StoreError
    return kind(
        f"the temporary folder {settings.temp_dir()} can't be used: {reason}. "
        "Set WARMPIPE_TMPDIR to a folder that has room and allows execution."
    )


def lack_of_room(failure: object, folder: Path) -> str | None:
    """If work in the folder has failed because its disk is full, the system's words for that."""
    for reason in _NO_ROOM:
        if reason in str(failure):
            return reason
    # torch's archive writer names no cause, and a process can't log one to a full disk.
    if shutil.disk_usage(folder).free < _FULL_BYTES:
        return _NO_SPACE
    return None


def remove_abandoned() -> None:
    """Removes this user's folders that no process holds a lock on."""
    for folder in settings.temp_dir().glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                status = os.fstat(descriptor)
                old = time.time() - status.st_mtime > _UNCLAIMED_SECONDS
                if status.st_uid == os.getuid() and old and try_lock(descriptor):
                    shutil.rmtree(folder, ignore_errors=True)
            finally:
                os.close(descriptor)


def _remove(path: Path, descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's folder alone.
        shutil.rmtree(path, ignore_errors=True)
    os.close(descriptor)
