"""Lists, pins and removes entries by name."""

import logging
from collections.abc import Iterable
from pathlib import Path

from warmpipe.errors import CorruptArtifact, UsageError
from warmpipe.keys.entry import Entry
from warmpipe.store import files, manifests, marks
from warmpipe.store.layout import Layout, id_of, key_files
from warmpipe.store.prune import PruneReport, Rules, prune, upkeep_lock

logger = logging.getLogger("warmpipe")


def entries(layout: Layout) -> list[Entry]:
    """All entries. A manifest that is damaged or unreadable is logged and left out."""
    with layout.access("read"):
        layout.refresh(layout.entries)
        pins = marks.pinned(layout)
        sound = manifests.read_all(list(key_files(layout.entries)), _warn)
        return [marks.describe(layout, each, each.id in pins) for each in sound]


def pin(layout: Layout, prefixes: Iterable[str], timeout: float | None) -> list[str]:
    paths = _locate(layout, prefixes)
    if not paths:
        return []
    with layout.access("write to"), upkeep_lock(layout, timeout):
        for entry_id, path in paths.items():
            layout.write(layout.pins / entry_id, b"")
            # A prune removes and then looks for a pin, so one of us sees the other.
            layout.refresh(Path(path).parent)
            if files.status(path) is None:
                files.remove(layout.pins / entry_id)
                raise manifests.no_entry(layout, entry_id)
    return list(paths)


def unpin(layout: Layout, prefixes: Iterable[str]) -> list[str]:
    with layout.access("write to"):
        # A pin outlives an entry that was set aside.
        ids = list(_locate(layout, prefixes, also=marks.pinned(layout)))
        for entry_id in ids:
            files.remove(layout.pins / entry_id)
    return ids


def remove(
    layout: Layout, prefixes: Iterable[str], *, dry_run: bool, timeout: float | None
) -> PruneReport:
    """Removes nothing unless every name is that of an unpinned entry."""
    ids = _locate(layout, prefixes).keys()
    with layout.access("read"):
        pinned = " ".join(sorted(entry_id[:8] for entry_id in ids & marks.pinned(layout)))
    if pinned:
        raise UsageError(f"a pinned entry can't be removed. Run `cachectl unpin {pinned}` first.")
    rules = Rules(lambda entry: entry.id in ids, older_than=0, damaged=ids)
    return prune(layout, rules, dry_run=dry_run, timeout=timeout)


def _warn(path: str, error: CorruptArtifact | PermissionError) -> None:
    if isinstance(error, PermissionError):
        logger.warning("entry %s can't be read: %s", id_of(path)[:8], error.strerror)
    else:
        logger.warning("%s. `cachectl verify --repair` sets it aside.", error)


def _locate(layout: Layout, prefixes: Iterable[str], also: Iterable[str] = ()) -> dict[str, str]:
    """Paths by id."""
    with layout.access("read"):
        layout.refresh(layout.entries)
        known = {id_of(path): path for path in (*also, *key_files(layout.entries))}
    ids = (manifests.locate(layout, prefix, known) for prefix in prefixes)
    return {entry_id: known[entry_id] for entry_id in ids}
