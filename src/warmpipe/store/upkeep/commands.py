"""Lists, pins and removes entries by name."""

import logging
import shlex
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from msgspec.structs import replace

from warmpipe.errors import CacheMiss, CorruptArtifact, UsageError
from warmpipe.keys.entry import Entry
from warmpipe.keys.explain import suggestion
from warmpipe.keys.manifest import Manifest, NewerEntry
from warmpipe.store import files
from warmpipe.store.contents import manifests, pins_and_uses
from warmpipe.store.layout import Layout, id_of
from warmpipe.store.upkeep.prune import PruneReport, Rules, prune, prune_ids, upkeep_lock
from warmpipe.system import prebuilt

Inventory = list[tuple[Entry, Manifest]]

logger = logging.getLogger("warmpipe")


def inventory(layout: Layout) -> Inventory:
    """All entries. A manifest that is damaged or unreadable is logged and left out."""
    with layout.access("read"):
        pins = pins_and_uses.pinned(layout)
        sound = manifests.read_all(manifests.all_paths(layout), _warn)
        return [(pins_and_uses.describe(layout, each, each.id in pins), each) for each in sound]


def entries(layout: Layout) -> list[Entry]:
    return [entry for entry, _ in inventory(layout)]


def prune_here(
    layout: Layout, rules: Rules, *, dry_run: bool = False, timeout: float | None = None
) -> PruneReport:
    """Prunes the cache, and with it what this machine keeps for its builds."""
    report = prune(layout, rules, dry_run=dry_run, timeout=timeout)
    sizes = prebuilt.prune(rules.records_older_than, dry_run=dry_run)
    return replace(
        report, leftovers=report.leftovers + len(sizes), freed_bytes=report.freed_bytes + sum(sizes)
    )


def pin(layout: Layout, prefixes: Iterable[str], timeout: float | None) -> list[str]:
    with layout.access("read"):
        paths = manifests.locate_all(layout.root, prefixes, manifests.all_paths(layout))
    if not paths:
        return []
    with layout.access("write to"), upkeep_lock(layout, timeout):
        pins = pins_and_uses.pinned(layout)
        last_new = next((each for each in reversed(paths) if each not in pins), None)
        for entry_id, path in paths.items():
            # Pins are only names in one folder, so syncing it once keeps them all.
            layout.write(layout.pins / entry_id, b"", durable=entry_id == last_new)
            # A prune removes and then looks for a pin, so one of us sees the other.
            layout.refresh(Path(path).parent)
            if files.status(path) is None:
                files.remove(layout.pins / entry_id)
                raise manifests.no_entry(layout.root, entry_id)
    return list(paths)


def unpin(layout: Layout, prefixes: Collection[str]) -> list[str]:
    with layout.access("write to"):
        pins = pins_and_uses.pinned(layout)  # A pin outlives an entry that was set aside.
        paths = [] if pins.issuperset(prefixes) else manifests.all_paths(layout)
        ids = list(manifests.locate_all(layout.root, prefixes, [*pins, *paths]))
        for entry_id in ids:
            files.remove(layout.pins / entry_id)
    return ids


def remove(
    layout: Layout,
    names: Iterable[str],
    *,
    dry_run: bool,
    timeout: float | None,
    pinned_here: set[str] | None = None,
) -> PruneReport:
    """Removes nothing unless all is unpinned. For a remote, `pinned_here` has the cache's pins."""
    with layout.access("read"):
        paths = manifests.all_paths(layout)
        ids = named(layout.root, names, paths, lambda: manifests.read_all(paths, _warn))
        refuse_pinned(
            ids & pins_and_uses.pinned(layout), None if pinned_here is None else layout.root
        )
    refuse_pinned(ids & (pinned_here or set()))
    if not ids:
        return prune(layout, Rules(), dry_run=dry_run, timeout=timeout)
    return prune_ids(layout, ids, paths, dry_run=dry_run, timeout=timeout)


def named(
    place: object, names: Iterable[str], paths: list[str], read: Callable[[], Iterable[Manifest]]
) -> set[str]:
    """The ids of the entries named. A name that starts no id is a model's, in any case."""
    ids = sorted(map(id_of, paths))
    prefixes: list[str] = []
    models: list[str] = []
    for name in names:
        start = name.strip().lower()
        first = ids[(index := bisect_left(ids, start)) : index + 1]
        is_prefix = not start or any(entry_id.startswith(start) for entry_id in first)
        (prefixes if is_prefix else models).append(name)
    found = {*manifests.locate_all(place, prefixes, paths)}
    labels = {manifest.id: manifest.model for manifest in read()} if models else {}
    for name in models:
        if not (own := {i for i, model in labels.items() if model.lower() == name.strip().lower()}):
            advice = suggestion(name, {*labels.values()}) or "`cachectl list` shows both."
            raise CacheMiss(
                f"there is no entry {name[:80]!r} in {place}, and no such model. {advice}"
            )
        found |= own
    return found


def refuse_pinned(ids: Collection[str], remote: object = None) -> None:
    if ids:
        where = f"--remote {shlex.quote(str(remote))} " if remote else ""
        pinned = " ".join(sorted(entry_id[:8] for entry_id in ids))
        raise UsageError(
            f"a pinned entry can't be removed. Run `cachectl unpin {where}{pinned}` first."
        )


def _warn(path: str, error: CorruptArtifact | PermissionError) -> None:
    if isinstance(error, PermissionError):
        logger.warning("entry %s can't be read: %s", id_of(path)[:8], error.strerror)
    elif isinstance(error, NewerEntry):
        logger.warning("%s.", error)
    else:
        logger.warning("%s. `cachectl verify --repair` sets it aside.", error)
