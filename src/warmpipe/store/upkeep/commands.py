"""Lists, pins, removes, prunes and verifies the entries of a cache folder."""

import logging
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from warmpipe.errors import CacheMiss, CorruptArtifact, UsageError
from warmpipe.keys.explain import suggestion
from warmpipe.keys.manifest import Manifest, NewerEntry
from warmpipe.store import files
from warmpipe.store.contents import manifests, pins_and_uses
from warmpipe.store.layout import Layout, id_of
from warmpipe.store.upkeep.prune import Described, PruneReport, Rules, prune, prune_ids, upkeep_lock
from warmpipe.store.upkeep.verify import VerifyReport, verify
from warmpipe.system import prebuilt

logger = logging.getLogger("warmpipe")


class Upkeep:
    """The upkeep commands on a cache folder. `RemoteUpkeep` has the same methods."""

    def __init__(self, layout: Layout, lock_timeout: float | None) -> None:
        self._layout, self._timeout = layout, lock_timeout

    def entries(self) -> list[Described]:
        """Lists all entries. A manifest that is damaged or unreadable is logged and left out."""
        layout = self._layout
        with layout.access("read"):
            pins = pins_and_uses.pinned(layout)
            sound = list(_readable(manifests.all_paths(layout)))
            return [(pins_and_uses.describe(layout, each, each.id in pins), each) for each in sound]

    def prune(self, rules: Rules, *, dry_run: bool) -> PruneReport:
        """Prunes the cache, and also the precompiled files that this machine keeps for builds."""
        report = prune(self._layout, rules, dry_run=dry_run, timeout=self._timeout)
        sizes = prebuilt.prune(rules.records_older_than, dry_run=dry_run)
        leftovers, freed = report.leftovers + len(sizes), report.freed_bytes + sum(sizes)
        return replace(report, leftovers=leftovers, freed_bytes=freed)

    def remove(
        self, names: Iterable[str], *, dry_run: bool, local_pins: set[str] | None = None
    ) -> PruneReport:
        """Removes all the named entries or none. Pass `local_pins` if this folder is a remote."""
        layout = self._layout
        with layout.access("read"):
            paths = manifests.all_paths(layout)
            ids = named(layout.root, names, paths, lambda: _readable(paths))
            remote = None if local_pins is None else layout.root
            refuse_pinned(ids & pins_and_uses.pinned(layout), remote)
        refuse_pinned(ids & (local_pins or set()))
        if not ids:
            return prune(layout, Rules(), dry_run=dry_run, timeout=self._timeout)
        return prune_ids(layout, ids, paths, dry_run=dry_run, timeout=self._timeout)

    def pin(self, prefixes: Collection[str]) -> list[str]:
        layout = self._layout
        with layout.access("read"):
            paths = manifests.locate(layout.root, prefixes, manifests.all_paths(layout))
        if not paths:
            return []
        with layout.access("write to"), upkeep_lock(layout, self._timeout):
            pins = pins_and_uses.pinned(layout)
            last_new = next((each for each in reversed(paths) if each not in pins), None)
            for entry_id, path in paths.items():
                # Pins are empty files in one folder, so syncing it once keeps them all.
                layout.write(layout.pins / entry_id, b"", durable=entry_id == last_new)
                # A prune removes the manifest and then looks for a pin, so one sees the other.
                layout.refresh(Path(path).parent)
                if files.status(path) is None:
                    files.remove(layout.pins / entry_id)
                    raise manifests.no_entry(layout.root, entry_id)
        return list(paths)

    def unpin(self, prefixes: Collection[str]) -> list[str]:
        layout = self._layout
        with layout.access("write to"):
            pins = pins_and_uses.pinned(layout)  # A pin outlives an entry that was set aside.
            paths = [] if pins.issuperset(prefixes) else manifests.all_paths(layout)
            ids = list(manifests.locate(layout.root, prefixes, [*pins, *paths]))
            for entry_id in ids:
                files.remove(layout.pins / entry_id)
        return ids

    def verify(self, *, repair: bool) -> VerifyReport:
        with self._layout.access("repair" if repair else "read"):
            return verify(self._layout, repair)


def named(
    place: object, names: Iterable[str], paths: list[str], read: Callable[[], Iterable[Manifest]]
) -> set[str]:
    """The ids that `names` stand for. Each is a prefix of an id, or else the name of a model."""
    ids = sorted(map(id_of, paths))
    prefixes: list[str] = []
    models: list[str] = []
    for name in names:
        (prefixes if manifests.starting_with(name, ids) else models).append(name)
    found = {*manifests.locate(place, prefixes, paths)}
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


def _readable(paths: list[str]) -> Iterator[Manifest]:
    for path, data in manifests.read_ahead(paths):
        try:
            if manifest := manifests.read(path, data):
                yield manifest
        except PermissionError as error:
            logger.warning("entry %s can't be read: %s", id_of(path)[:8], error.strerror)
        except NewerEntry as error:
            logger.warning("%s.", error)
        except CorruptArtifact as error:
            logger.warning("%s. `cachectl verify --repair` sets it aside.", error)
