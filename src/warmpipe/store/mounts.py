"""What kind of file system a folder is on, and how far its locks reach."""

import os
import re
from pathlib import Path
from typing import NamedTuple


class Mount(NamedTuple):
    kind: str
    options: frozenset[str]

    @property
    def is_nfs(self) -> bool:
        return self.kind in ("nfs", "nfs4")

    @property
    def is_fuse(self) -> bool:
        return self.kind.partition(".")[0] == "fuse"

    @property
    def server_keeps_locks(self) -> bool:
        return self.is_nfs and not self.options & {"nolock", "local_lock=all", "local_lock=flock"}


def mount_of(path: Path) -> Mount:
    try:
        table = Path("/proc/self/mounts").read_text(errors="surrogateescape")
    except OSError:
        table = ""
    return find_mount(table, Path(os.path.realpath(path)))


def find_mount(table: str, path: Path) -> Mount:
    found, depth = Mount("unknown", frozenset()), 0
    for line in table.split("\n"):
        if len(fields := line.split(" ")) >= 4:
            point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[1]))
            if path.is_relative_to(point) and len(point.parts) >= depth:
                found, depth = Mount(fields[2], frozenset(fields[3].split(","))), len(point.parts)
    return found


def lock_scope(folder: Path) -> str:
    """A name shared by all processes that see each other's file locks here. Empty if unknown."""
    if mount_of(folder).server_keeps_locks:
        return "server"
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat(folder).st_dev}"
    except OSError:
        return ""
