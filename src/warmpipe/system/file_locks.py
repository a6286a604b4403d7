"""The operating system's locks on open files, taken through the `filelock` package.

Only its functions for descriptors are used. `FileLock` also opens the file, and makes every `fork`
wait meanwhile, so one hung mount would stop the process from starting children.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from warmpipe.system import forks


def library() -> Any:
    """Imports `filelock` at the first lock, because most commands take none.

    Returns `None` if that fails, and the work goes on as it does where locks don't work. A process
    that gave up root may be unable to import, and version 3.30 can't be imported during exit.
    """
    with suppress(ImportError, RuntimeError):
        return forks.imported("filelock")
    return None


def try_lock(descriptor: int) -> bool | None:
    """Tries once to lock an open file.

    Returns true if it got the lock, false if another holds it, and `None` if locks don't work here.
    """
    with suppress(OSError):
        if filelock := library():
            return bool(filelock.lock_descriptor(descriptor, blocking=False))
    return None


@contextmanager
def locked(path: Path, mode: int) -> Iterator[bool | None]:
    """Opens or creates the file, yields the result of `try_lock`, and unlocks it afterwards."""
    result = None
    with ExitStack() as opened:
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
            opened.callback(_unlock_and_close, descriptor, os.getpid())
            with suppress(OSError):  # The file may belong to another user.
                os.fchmod(descriptor, mode)
            result = try_lock(descriptor)
        yield result


def _unlock_and_close(descriptor: int, owner: int) -> None:
    # A forked child shares the lock. So closing would not free it, and a child must not unlock it.
    with suppress(OSError):
        if os.getpid() == owner and (filelock := library()):
            filelock.unlock_descriptor(descriptor)
    with suppress(OSError):
        os.close(descriptor)
