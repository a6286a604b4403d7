"""Private temporary folders that outlive neither a normal exit nor, for long, a killed process."""

import contextlib
import os
import re
import shutil
import tempfile
import time
import weakref
from pathlib import Path

from warmpipe.errors import StoreError
from warmpipe.system import settings

_PREFIX = "warmpipe-scratch-"
_UNCLAIMED_SECONDS = 60  # Between making a folder and locking it.
_LOADER_TOKEN = re.compile(r"\$\{?(ORIGIN|LIB|PLATFORM)\b\}?")


class Scratch:
    """A folder that its process holds a lock on. One that nobody holds is abandoned."""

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
    reason = getattr(cause, "strerror", None) or cause
    return StoreError(
        f"the temporary folder {settings.temp_dir()} can't be used: {reason}. "
        "Set WARMPIPE_TMPDIR to a folder that has room and allows execution."
    )


def remove_abandoned() -> None:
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


def try_lock(descriptor: int) -> bool:
    """Takes the kernel's lock on an open file, unless another holds it."""
    import fcntl  # Not on Windows, where the package must still import.

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove(path: Path, descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's folder alone.
        shutil.rmtree(path, ignore_errors=True)
    os.close(descriptor)
