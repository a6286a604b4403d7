"""File operations that are safe on NFS, with concurrent writers, and if the process crashes."""

import errno
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from warmpipe.errors import CorruptArtifact
from warmpipe.store.modes import UNSUPPORTED, Modes, is_group_folder
from warmpipe.store.watchdog import note_answer

T = TypeVar("T")
AnyPath = Path | str

TEMPORARY = re.compile(r"\.warmpipe-[0-9a-f]{32}\.tmp")

_RETRY_PAUSES = (0, 0.005, 0.02, 0.1, 0.4)


def read(path: AnyPath, limit: int) -> bytes:
    """Reads a regular file of at most `limit` bytes, or raises `CorruptArtifact`."""

    def attempt() -> bytes:
        # Without O_NONBLOCK, a FIFO in a file's place would hang the reader.
        with _opened(path, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
            found = os.fstat(descriptor)
            if not stat.S_ISREG(found.st_mode):
                raise CorruptArtifact("it is not a regular file")
            if found.st_size > limit:
                raise CorruptArtifact(f"it has {found.st_size} bytes, more than {limit}")
            data = os.read(descriptor, found.st_size)
            while (left := found.st_size - len(data)) and (more := os.read(descriptor, left)):
                data += more
            return data

    try:
        return _retry(attempt, errno.ESTALE)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENXIO):  # A link that loops, or a socket.
            raise CorruptArtifact("it is not a regular file") from None
        raise


def write(
    root: Path, staging: Path, path: Path, data: bytes, *, replace: bool, durable: bool
) -> bool:
    """Writes a file atomically, with the permissions of `root`, which is a folder above it.

    Returns false if the file exists and `replace` is false. The temporary file is written in
    `staging`. Missing folders are made.
    """

    def attempt() -> bool:
        temporary = temporary_name(staging)
        _make_folder(root, staging)
        try:
            with _opened(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                rest = memoryview(data)
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
                Modes.of(root).apply(descriptor)
                if durable:
                    _sync(descriptor)
            _make_folder(root, path.parent)
            if replace:
                os.replace(temporary, path)
            elif not _link(temporary, path):
                return False
        except OSError as error:
            error.filename = error.filename or str(path)  # A descriptor's errors name no file.
            raise
        finally:
            with suppress(OSError):
                os.unlink(temporary)
        if durable:
            with suppress(FileNotFoundError), _opened(path.parent, os.O_RDONLY) as descriptor:
                _sync(descriptor)
        return True

    return _in_folder(root, path.parent, attempt)


def make_folder(root: Path, folder: Path) -> None:
    """Makes `folder`, which is `root` or lies below it."""
    _in_folder(root, folder, lambda: _make_folder(root, folder))


def remove(path: AnyPath) -> bool:
    """Removes a file. Returns false if it was gone already."""
    try:
        _retry(lambda: os.unlink(path), errno.ESTALE)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def move(source: AnyPath, target: AnyPath) -> None:
    """Renames a file, unless it is gone."""
    with suppress(FileNotFoundError):
        _retry(lambda: os.replace(source, target), errno.ESTALE)


def status(path: AnyPath) -> os.stat_result | None:
    try:
        return _retry(lambda: os.lstat(path), errno.ESTALE)
    except (FileNotFoundError, NotADirectoryError):
        return None


def names(folder: AnyPath) -> list[str]:
    """The names in a folder. A missing folder counts as empty."""
    try:
        return _retry(lambda: os.listdir(folder), errno.ESTALE)
    except (FileNotFoundError, NotADirectoryError):
        return []


def children(folder: AnyPath, pattern: re.Pattern[str]) -> Iterator[os.DirEntry[str]]:
    """Yields the folder's children whose names match. A missing folder counts as empty."""
    seen: set[str] = set()
    for pause in (*_RETRY_PAUSES, None):
        try:
            with os.scandir(folder) as listing:
                for child in listing:
                    note_answer()
                    if child.name not in seen and pattern.fullmatch(child.name):
                        seen.add(child.name)
                        yield child
            return
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            if error.errno != errno.ESTALE or pause is None:
                raise
            time.sleep(pause)


def refresh(root: Path, folder: Path) -> None:
    """Makes NFS forget its cached look-ups in `folder` and on the way to it.

    A client remembers "not found" for up to a minute. Opening the file again does not clear
    that, but listing its folder does, so list each folder from the top.
    """
    top = next((above for above in (root, *root.parents) if os.path.isdir(above)), root)
    for step in reversed([folder, *folder.parents]):
        if step.is_relative_to(top):
            with suppress(OSError), os.scandir(step) as listing:
                next(listing, None)
            note_answer()


def _in_folder(root: Path, folder: Path, attempt: Callable[[], T]) -> T:
    # While a folder is empty, a prune may remove it, or another writer may replace it.
    return _retry(attempt, errno.ENOENT, errno.ESTALE, between=lambda: refresh(root, folder))


def _make_folder(root: Path, folder: Path) -> None:
    if folder.is_dir():
        return
    if folder == root:
        _make_root(root)
        return
    _make_folder(root, folder.parent)
    refresh(root, folder.parent)
    if not folder.is_dir():
        _make_with_modes(folder, Modes.of(root))


def _make_root(root: Path) -> None:
    if not root.parent.is_dir():
        _make_root(root.parent)
    if is_group_folder(root.parent):
        _make_with_modes(root, Modes.of(root.parent))
    else:
        with suppress(FileExistsError):
            os.mkdir(root, 0o755)


def _make_with_modes(folder: Path, modes: Modes) -> None:
    # Set the modes and then rename, so that no crash leaves a folder that others can't enter.
    temporary = temporary_name(folder.parent)
    os.mkdir(temporary, 0o700)
    try:
        with _opened(temporary, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW) as descriptor:
            modes.apply(descriptor)
        os.rename(temporary, folder)
    except BaseException as error:
        with suppress(OSError):
            os.rmdir(temporary)
        if getattr(error, "errno", None) not in (errno.EEXIST, errno.ENOTEMPTY):
            raise


def _link(temporary: Path, path: Path) -> bool:
    try:
        os.link(temporary, path)
    except FileExistsError:
        # If NFS loses its first reply, it repeats the request and then finds its own link.
        return os.stat(temporary).st_nlink == 2
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        if os.path.lexists(path):
            return False
        os.rename(temporary, path)
    return True


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def temporary_name(folder: Path) -> Path:
    return folder / f".warmpipe-{os.urandom(16).hex()}.tmp"


@contextmanager
def _opened(path: AnyPath, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _retry(attempt: Callable[[], T], *codes: int, between: Callable[[], None] | None = None) -> T:
    for pause in _RETRY_PAUSES:
        try:
            return attempt()
        except OSError as error:
            if error.errno not in codes:
                raise
        finally:
            note_answer()
        time.sleep(pause)
        if between:
            between()
    return attempt()
