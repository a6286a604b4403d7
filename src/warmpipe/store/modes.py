"""Gives each new file in a cache the permissions of the cache's own folder."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

UNSUPPORTED = frozenset({errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP})
"""The errors by which a file system says that it lacks modes, hard links or fsync."""

_GROUP_FOLDER = stat.S_ISGID | stat.S_IWGRP


class Modes(NamedTuple):
    """The modes and group of new files. A writer's own defaults would lock other users out."""

    folder: int
    owner: int
    group: int

    @classmethod
    def of(cls, root: Path) -> Self:
        found = os.stat(root)
        inherit_group = stat.S_ISGID if found.st_mode & _GROUP_FOLDER else 0
        return cls(found.st_mode & 0o777 | 0o700 | inherit_group, found.st_uid, found.st_gid)

    @property
    def file(self) -> int:
        return self.folder & 0o666

    def apply(self, descriptor: int) -> None:
        found = os.fstat(descriptor)
        mode = self.folder if stat.S_ISDIR(found.st_mode) else self.file
        if found.st_uid == 0 != self.owner:  # Otherwise a run under sudo locks the owner out.
            with suppress(OSError):
                os.fchown(descriptor, self.owner, -1)
        if mode & stat.S_IRWXG and found.st_gid != self.group:
            try:
                os.fchown(descriptor, -1, self.group)
            except OSError:
                # The file stays in another group, so give that group only what everybody has.
                mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        try:
            os.fchmod(descriptor, mode)
        except OSError as error:
            if error.errno not in UNSUPPORTED:  # Some mounts have fixed modes.
                raise


def is_group_folder(folder: Path) -> bool:
    """Whether it was set up for a team: setgid and group-writable, but not open to all."""
    return os.stat(folder).st_mode & (_GROUP_FOLDER | stat.S_IWOTH) == _GROUP_FOLDER
