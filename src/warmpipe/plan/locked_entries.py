"""Checks, pulls and pushes exactly the entries of a lock file. None of it imports torch."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from warmpipe.errors import ArtifactMismatch, CacheMiss, CorruptArtifact, Difference, WarmpipeError
from warmpipe.graph.device import without_torch
from warmpipe.keys import explain, retired
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.matching import machine_differences, recipe_differences
from warmpipe.keys.recipe import recipe_for
from warmpipe.plan.lock_file import Locked, LockFile
from warmpipe.store import Store
from warmpipe.store.contents import manifests

if TYPE_CHECKING:
    from warmpipe.remote.sync.report import SyncReport

_PULL = "`cachectl pull REMOTE --lock FILE` fetches it."


def as_filter(lock_file: LockFile) -> str:
    """The filter that only the locked builds pass."""
    return f"content={','.join(locked.content for locked in lock_file.values())}"


def stored(store: Store, locked: Locked) -> Manifest:
    """The locked entry's manifest. Raises `CacheMiss` unless the store has that very build."""
    with store.tree.access("read"):
        folder = store.tree.entries / locked.folder
        store.tree.refresh(folder)
        manifest = manifests.read(folder / f"{locked.id}.json")
    if manifest is None:
        raise CacheMiss(f"{locked} is not in {store.root}. {_PULL}")
    if manifest.content != locked.content:
        found = [Difference("content", manifest.content, locked.content)]
        raise ArtifactMismatch(
            f"{locked} is another build:\n{explain.table(found)}\n{_PULL}", found
        )
    return manifest


def problems(store: Store, lock_file: LockFile) -> Iterator[tuple[Locked, WarmpipeError]]:
    """Yields each entry that this machine can't serve from the store, with the reason."""
    for locked in lock_file.values():
        try:
            manifest = stored(store, locked)
            structure = store.read(manifest)["structure"]
        except (CacheMiss, CorruptArtifact) as error:
            yield locked, error
            continue
        if found := [*retired.differences(manifest.key, structure)]:
            yield locked, explain.refusal(manifest, found, "Then use the new lock file.")
        elif found := _differences_from_here(manifest.key, locked):
            yield locked, _cannot_serve_here(locked, found)


def require_all(lock_file: LockFile, report: "SyncReport", store: Store) -> None:
    """Raises unless the store has every locked entry after this pull, or would have."""
    arrived = {each.id for each in (*report.transferred, *report.signed) if report.dry_run}
    for locked in lock_file.values():
        with suppress(CacheMiss, CorruptArtifact):
            store.read(stored(store, locked))
            arrived.add(locked.id)
    if any(each.id not in arrived for each in (*report.transferred, *report.unchanged)):
        raise CacheMiss(f"{store.root} can't hold all the locked entries. Raise WARMPIPE_MAX_SIZE.")
    if lacking := [str(locked) for locked in lock_file.values() if locked.id not in arrived]:
        names = explain.shortened(", ".join(lacking), 400)
        raise CacheMiss(
            f"{report.remote} lacks the locked build of {names}. "
            "Run `cachectl push --lock` where the lock file was written."
        )


def _cannot_serve_here(locked: Locked, found: list[Difference]) -> ArtifactMismatch:
    lines = [f"{locked} can't serve here:"]
    for name, built, here in found:
        lines.append(explain.printable(f"  {name}: built for {built}, and this node has {here}"))
    if [difference.field for difference in found] == ["driver"]:
        lines.append("Upgrade NVIDIA's driver, or use a torch for an older CUDA.")
    else:
        lines.append("Build the plan on a machine like this.")
    return ArtifactMismatch("\n".join(lines), found)


def _differences_from_here(key: Key, locked: Locked) -> list[Difference]:
    machines = without_torch.machines(key.machine.device)
    found = min(([*machine_differences(key.machine, here)] for here in machines), key=len)
    found += without_torch.driver_differences(machines[0])
    for name, built in (*key.module.libraries.items(), *locked.packages):
        installed = without_torch.library_version(name)
        # A package's own version may have a label, such as `+cu128`, that its metadata lacks.
        if name != "torch" and built.partition("+")[0] != installed.partition("+")[0]:
            found.append(Difference(f"{name} version", built, installed))
    return [*found, *recipe_differences(key.recipe, recipe_for(key.recipe.mode))]
