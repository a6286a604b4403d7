"""Removes entries from a cache folder, and then the blobs that no entry names."""

from collections.abc import Collection, Iterable
from pathlib import Path

from msgspec.structs import replace

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.manifest import Claims, Manifest, NewerEntry
from warmpipe.store import files
from warmpipe.store.contents import blobs, manifests, pins_and_uses
from warmpipe.store.tree import DIGEST, Tree
from warmpipe.store.upkeep import sweep
from warmpipe.store.upkeep.inventory import Inventory
from warmpipe.store.upkeep.plans import Plan, PruneReport, blob_refs


class Removal:
    """One plan for a folder, with the other files that go. `report` is that of a dry run."""

    def __init__(self, tree: Tree, inventory: Inventory, plan: Plan) -> None:
        self._tree, self._plan = tree, plan
        self._leftovers = [*plan.damaged]
        if plan.leftovers_older_than is not None:
            owners = inventory.owners().values()
            self._leftovers += sweep.leftovers(tree, owners, plan.leftovers_older_than)
        unused = _unused_blobs(tree, plan)
        of_victims = _digests(manifest for _, manifest in plan.victims)
        strays = [path for path in unused if path.stem not in of_victims]
        self.report = PruneReport(
            removed=[entry for entry, _ in plan.victims],
            leftovers=len(strays) + len(self._leftovers),
            freed_bytes=sum(unused.values()),
            kept_bytes=sum(ref.size for ref in plan.kept),
            dry_run=True,
        )

    def carry_out(self) -> PruneReport:
        tree, plan = self._tree, self._plan
        removed = [pair for pair in plan.victims if _remove_entry(tree, pair[1])]
        sweep.clear(self._leftovers)
        sweep.clear_emptied(tree.entries, plan.damaged)
        _collect_blobs(tree, plan._replace(victims=removed))
        if plan.leftovers_older_than is not None:
            sweep.clear_empty_folders(tree)
        return replace(self.report, removed=[entry for entry, _ in removed], dry_run=False)


def _unused_blobs(tree: Tree, plan: Plan) -> dict[Path, int]:
    """The sizes of the blobs to delete. A new, unused blob stays, as a writer may still need it."""
    needed = {ref.digest for ref in plan.kept}
    released = _digests(manifest for _, manifest in plan.victims)
    return {
        path: found.st_size
        for digest, path, found in blobs.stored(tree, but=needed)
        if digest not in needed
        and (digest in released or path.suffix or sweep.is_older(found, sweep.GRACE_SECONDS))
    }


def _remove_entry(tree: Tree, manifest: Manifest) -> bool:
    path = tree.manifest(manifest.key)
    if pins_and_uses.is_pinned(tree, manifest.id) or not files.remove(path):
        return False
    if pins_and_uses.is_pinned(tree, manifest.id):  # It was pinned just now, despite the lock.
        tree.write(path, manifest.encode())
        return False
    signatures = [child.path for child in files.children(tree.signatures_of(manifest), DIGEST)]
    sweep.clear([str(tree.used / manifest.id), *signatures])
    sweep.clear_emptied(tree.signatures, signatures)
    sweep.clear_emptied(tree.entries, [path])
    return True


def _collect_blobs(tree: Tree, plan: Plan) -> None:
    """Deletes unused blobs. It renames them, looks for new entries, and only then deletes.

    A writer publishes its manifest and then checks its blobs. So either we see its manifest
    here, or it sees that the blob has lost its name and writes it again.
    """
    for path in _unused_blobs(tree, plan):
        if not path.suffix:
            files.move(path, path.with_suffix(blobs.DOOMED))
    stored = blobs.stored(tree, but={ref.digest for ref in plan.kept})
    doomed = {digest: path for digest, path, _ in stored if path.suffix}
    if not doomed:
        return
    naming = (
        path
        for path in manifests.all_paths(tree)
        if any(ref.digest in doomed for ref in manifests.blobs_of(path))
    )
    problems: list[CorruptArtifact] = []
    needed = {*_digests(manifests.read_each(naming, problems.append))}
    needed.update(_digests(NewerEntry.among(problems)))
    for digest, path in doomed.items():
        if digest in needed:
            files.move(path, tree.blob(digest))
        else:
            files.remove(path)
    sweep.clear_emptied(tree.blobs, doomed.values())


def _digests(entries: Iterable[Manifest | Claims]) -> Collection[str]:
    return {ref.digest for ref in blob_refs(entries)}
