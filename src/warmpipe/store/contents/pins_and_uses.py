"""Records which entries are pinned and when each was last used, as empty files named by id."""

import os
from collections import Counter
from functools import partial
from typing import NamedTuple

from warmpipe.errors import StoreError
from warmpipe.store import files, watchdog
from warmpipe.store.log import Log, Pace, log_for
from warmpipe.store.tree import DIGEST, Tree

USES_EXIT_SECONDS = 5  # A use that is not written is written by the next start.


class Use(NamedTuple):
    """The event that an entry has served a call."""

    id: str
    graph: str
    """Its `Manifest.graph`, which also stands for the entries of other revisions."""


def log_of_uses(tree: Tree) -> Log:
    """The log that keeps a server's graphs from looking unused, long after it has loaded them."""
    pace = Pace(first=60, longest=3600)
    return log_for(tree.used, lambda: Log(partial(_note, tree), pace, USES_EXIT_SECONDS))


def _note(tree: Tree, uses: Counter[Use]) -> bool:
    if watchdog.is_hung(tree.root):
        return False
    try:
        with tree.access("write to"):
            for use in uses if tree.used.is_dir() else ():
                has_own_entry = files.status(tree.used / use.id) is not None
                touch(tree, use.id if has_own_entry else use.graph)
    except StoreError:
        return False
    return True


def touch(tree: Tree, entry_id: str) -> None:
    path = tree.used / entry_id
    try:
        os.utime(path, follow_symlinks=False)
    except (FileNotFoundError, PermissionError):
        tree.write(path, b"", replace=True, durable=False)


def pinned(tree: Tree) -> set[str]:
    tree.refresh(tree.pins)
    return {child.name for child in files.children(tree.pins, DIGEST)}


def is_pinned(tree: Tree, entry_id: str) -> bool:
    tree.refresh(tree.pins)
    return files.status(tree.pins / entry_id) is not None


def last_use(tree: Tree, name: str) -> float | None:
    """When the entry with this id, or the graph with this digest, was last used."""
    used = files.status(f"{tree.used}/{name}")
    return used.st_mtime if used else None
