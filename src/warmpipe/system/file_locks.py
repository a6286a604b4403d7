"""The operating system's locks on open files, taken through the `filelock` package.

Only its functions for descriptors are used. `FileLock` also opens the file, and makes every `fork`
wait meanwhile, so one hung mount would stop the process from starting children.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import ModuleType

from warmpipe.system import forks


def library() -> ModuleType:
    """Returns `filelock`. Importing it takes 12 to 36 ms, and most commands take no lock."""
    # A forked child would inherit the lock of an unfinished import, and hang.
    with nullcontext() if "filelock" in sys.modules else forks.postponed():
        import filelock
    return filelock


def try_lock(descriptor: int) -> bool | None:
    """Tries once to lock an open file.

    Returns true if it got the lock, false if another holds it, and `None` if locks don't work here.
    """
    filelock = library()
    try:
        return bool(filelock.lock_descriptor(descriptor, blocking=False))
    except OSError:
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
    if os.getpid() == owner:
        with suppress(OSError):
            library().unlock_descriptor(descriptor)
    with suppress(OSError):
        os.close(descriptor)
