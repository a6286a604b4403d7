"""Records which entries are pinned and when each was last used, as empty files named by id."""

import os
from collections import Counter
from functools import partial
from typing import NamedTuple

from warmpipe.errors import StoreError
from warmpipe.store import files, watchdog
from warmpipe.store.layout import DIGEST, Layout
from warmpipe.store.log import Log, Pace, log_for

USES_EXIT_SECONDS = 5  # A use that is not written is written by the next start.


class Use(NamedTuple):
    """The event that an entry has served a call."""

    id: str
    graph: str
    """Its `Manifest.graph`, which also stands for the entries of other revisions."""


def log_of_uses(layout: Layout) -> Log:
    """The log that keeps a server's graphs from looking unused, long after it has loaded them."""
    pace = Pace(first=60, longest=3600, heeds_urgency=False)
    return log_for(layout.used, lambda: Log(partial(_note, layout), pace, USES_EXIT_SECONDS))


def _note(layout: Layout, uses: Counter[Use]) -> bool:
    if watchdog.is_hung(layout.root):
        return False
    try:
        with layout.access("write to"):
            for use in uses if layout.used.is_dir() else ():
                has_own_entry = files.status(layout.used / use.id) is not None
                touch(layout, use.id if has_own_entry else use.graph)
    except StoreError:
        return False
    return True


def touch(layout: Layout, entry_id: str) -> None:
    path = layout.used / entry_id
    try:
        os.utime(path, follow_symlinks=False)
    except (FileNotFoundError, PermissionError):
        layout.write(path, b"", replace=True, durable=False)


def pinned(layout: Layout) -> set[str]:
    layout.refresh(layout.pins)
    return {child.name for child in files.children(layout.pins, DIGEST)}


def is_pinned(layout: Layout, entry_id: str) -> bool:
    layout.refresh(layout.pins)
    return files.status(layout.pins / entry_id) is not None


def last_use(layout: Layout, name: str) -> float | None:
    """When the entry with this id, or the graph with this digest, was last used."""
    used = files.status(f"{layout.used}/{name}")
    return used.st_mtime if used else None
