"""A cache folder, as a back end of upkeep."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from msgspec.structs import replace

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.manifest import BlobRef, Manifest, NewerEntry
from warmpipe.store import files
from warmpipe.store.contents import blobs, manifests, pins_and_uses
from warmpipe.store.locks.leases import LockTimeout
from warmpipe.store.locks.lock import Lock
from warmpipe.store.tree import Tree, id_of
from warmpipe.store.upkeep import repair, sweep
from warmpipe.store.upkeep.backend import Remedies, UsesKnown
from warmpipe.store.upkeep.inventory import Fault, Inventory, Readings, Trouble
from warmpipe.store.upkeep.plans import Plan, PruneReport
from warmpipe.store.upkeep.removal import Removal
from warmpipe.system.daemons import Result
from warmpipe.system.lazy import lazy

# Publishing to a folder also marks the entry as used. A use this soon after it is no node's.
_PUBLISHING_SECONDS = 60


def upkeep_lock(tree: Tree, timeout: float | None) -> AbstractContextManager[None]:
    return Lock(tree, "upkeep").held("tidying the cache", timeout)


class FolderInventory(Inventory):
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        super().__init__(manifests.all_paths(tree), pins_and_uses.pinned(tree))

    def read(self, paths: list[str]) -> Readings:
        found: Readings = {}
        for path, data in manifests.read_ahead(paths):
            try:
                if manifest := manifests.read(path, data):
                    found[path] = manifest
            except (CorruptArtifact, OSError) as error:
                found[path] = error
        return found

    def blobs_of(self, path: str) -> Collection[BlobRef]:
        return manifests.blobs_of(path)

    def last_use(self, manifest: Manifest) -> float | None:
        used = pins_and_uses.last_use(self._tree, manifest.id)
        if self._graphs_used and manifest.graph in self._graphs_used:
            return max(used or 0, pins_and_uses.last_use(self._tree, manifest.graph) or 0)
        return used

    def has_note_of_use(self, manifest: Manifest) -> bool:
        file = files.status(self._tree.manifest(manifest.key))
        arrived = file.st_mtime if file else 0
        return (self.last_use(manifest) or 0) > arrived + _PUBLISHING_SECONDS

    def is_discarded(self, path: str, age: float) -> bool:
        return sweep.is_older(files.status(path), age)

    def blob_files(self) -> dict[str, int]:
        return {str(path): status.st_size for _, path, status in blobs.stored(self._tree)}

    def check_blobs(self, refs: list[BlobRef]) -> Iterator[Trouble | None]:
        for ref in refs:
            try:
                blobs.read(self._tree, ref)
            except (CorruptArtifact, OSError) as error:
                yield error.with_traceback(None)  # Its frames hold the blob.
            else:
                yield None

    def warning(self, path: str, trouble: Trouble) -> str:
        if isinstance(trouble, PermissionError):
            return f"entry {id_of(path)[:8]} can't be read: {trouble.strerror}"
        if isinstance(trouble, OSError):
            raise trouble
        if isinstance(trouble, NewerEntry):
            return f"{trouble}."
        return f"{trouble}. `cachectl verify --repair` sets it aside."

    @lazy
    def _graphs_used(self) -> set[str]:
        """The names in `used/` that are no entry's id."""
        return {*files.names(self._tree.used)}.difference(map(id_of, self.paths))


class FolderBackend:
    def __init__(self, tree: Tree, lock_timeout: float | None, *, is_remote: bool = False) -> None:
        self.name = str(tree.root)
        self.is_remote = is_remote
        self.uses_known: UsesKnown = "some" if is_remote else "all"
        self._tree, self._timeout = tree, lock_timeout

    def inspect(self, read: Callable[[Inventory], Result]) -> Result:
        with self._tree.access("read"):
            return read(FolderInventory(self._tree))

    def remove(self, choose: Callable[[Inventory], Plan], *, dry_run: bool) -> PruneReport:
        tree = self._tree

        def prepare(inventory: Inventory) -> Removal:
            return Removal(tree, inventory, choose(inventory))

        removal = self.inspect(prepare)
        # With nothing to do, create no lock file: the folder may not be a cache at all.
        if dry_run or not (removal.report.removed or removal.report.leftovers):
            return replace(removal.report, dry_run=dry_run)
        with tree.access("write to"):
            with suppress(LockTimeout), upkeep_lock(tree, 0):
                return removal.carry_out()
            with upkeep_lock(tree, self._timeout):  # After a wait, the plan is out of date.
                return self.inspect(prepare).carry_out()

    def pin(self, prefixes: Collection[str]) -> list[str]:
        tree = self._tree
        with tree.access("read"):
            paths = manifests.locate(tree.root, prefixes, manifests.all_paths(tree))
        if not paths:
            return []
        with tree.access("write to"), upkeep_lock(tree, self._timeout):
            pins = pins_and_uses.pinned(tree)
            last_new = next((each for each in reversed(paths) if each not in pins), None)
            for entry_id, path in paths.items():
                # Pins are empty files in one folder, so syncing it once keeps them all.
                tree.write(tree.pins / entry_id, b"", durable=entry_id == last_new)
                # A prune removes the manifest and then looks for a pin, so one sees the other.
                tree.refresh(Path(path).parent)
                if files.status(path) is None:
                    files.remove(tree.pins / entry_id)
                    raise manifests.no_entry(tree.root, entry_id)
        return list(paths)

    def unpin(self, prefixes: Collection[str]) -> list[str]:
        tree = self._tree
        with tree.access("write to"):
            pins = pins_and_uses.pinned(tree)  # A pin outlives an entry that was set aside.
            paths = [] if pins.issuperset(prefixes) else manifests.all_paths(tree)
            ids = list(manifests.locate(tree.root, prefixes, [*pins, *paths]))
            for entry_id in ids:
                files.remove(tree.pins / entry_id)
        return ids

    def recheck(
        self, survey: Callable[[Inventory], dict[str, Fault]], remedies: Remedies | None
    ) -> dict[str, Fault]:
        faults = self.inspect(survey)
        if remedies is None:
            return faults
        with self._tree.access("repair"):
            for path, fault in faults.items():
                if fault.kind != "damaged":
                    continue
                if fault.manifest:
                    repair.set_aside(self._tree, fault.manifest)
                else:
                    self._tree.set_aside(path)
                remedies[path] = fault, ""
        return {path: fault for path, fault in faults.items() if path not in remedies}
