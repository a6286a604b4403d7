"""Lists, pins and removes entries by name."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path

from warmpipe.errors import CorruptArtifact, UsageError
from warmpipe.keys.entry import Entry
from warmpipe.store import files, manifests, marks
from warmpipe.store.layout import Layout, id_of
from warmpipe.store.prune import PruneReport, Rules, prune, prune_ids, upkeep_lock

logger = logging.getLogger("warmpipe")


def entries(layout: Layout) -> list[Entry]:
    """All entries. A manifest that is damaged or unreadable is logged and left out."""
    with layout.access("read"):
        pins = marks.pinned(layout)
        sound = manifests.read_all(manifests.all_paths(layout), _warn)
        return [marks.describe(layout, each, each.id in pins) for each in sound]


def pin(layout: Layout, prefixes: Iterable[str], timeout: float | None) -> list[str]:
    with layout.access("read"):
        paths = manifests.locate_all(layout, prefixes, manifests.all_paths(layout))
    if not paths:
        return []
    with layout.access("write to"), upkeep_lock(layout, timeout):
        pins = marks.pinned(layout)
        last_new = next((each for each in reversed(paths) if each not in pins), None)
        for entry_id, path in paths.items():
            # Pins are only names in one folder, so syncing it once keeps them all.
            layout.write(layout.pins / entry_id, b"", durable=entry_id == last_new)
            # A prune removes and then looks for a pin, so one of us sees the other.
            layout.refresh(Path(path).parent)
            if files.status(path) is None:
                files.remove(layout.pins / entry_id)
                raise manifests.no_entry(layout, entry_id)
    return list(paths)


def unpin(layout: Layout, prefixes: Collection[str]) -> list[str]:
    with layout.access("write to"):
        pins = marks.pinned(layout)  # A pin outlives an entry that was set aside.
        paths = [] if pins.issuperset(prefixes) else manifests.all_paths(layout)
        ids = list(manifests.locate_all(layout, prefixes, [*pins, *paths]))
        for entry_id in ids:
            files.remove(layout.pins / entry_id)
    return ids


def remove(
    layout: Layout, prefixes: Iterable[str], *, dry_run: bool, timeout: float | None
) -> PruneReport:
    """Removes nothing unless every name is that of an unpinned entry."""
    with layout.access("read"):
        paths = manifests.all_paths(layout)
        ids = manifests.locate_all(layout, prefixes, paths).keys()
        pinned = " ".join(sorted(entry_id[:8] for entry_id in ids & marks.pinned(layout)))
    if pinned:
        raise UsageError(f"a pinned entry can't be removed. Run `cachectl unpin {pinned}` first.")
    if not ids:
        return prune(layout, Rules(), dry_run=dry_run, timeout=timeout)
    return prune_ids(layout, ids, paths, dry_run=dry_run, timeout=timeout)


def _warn(path: str, error: CorruptArtifact | PermissionError) -> None:
    if isinstance(error, PermissionError):
        logger.warning("entry %s can't be read: %s", id_of(path)[:8], error.strerror)
    else:
        logger.warning("%s. `cachectl verify --repair` sets it aside.", error)
