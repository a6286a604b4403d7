"""Opens a remote for upkeep, and keeps other writers out while it is changed."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from warmpipe.remote import remote_paths
from warmpipe.remote.addresses import parse_address
from warmpipe.remote.contract import Remote
from warmpipe.remote.reading.double_check import Careful
from warmpipe.remote.reading.download import manifest_paths
from warmpipe.remote.retries import until_settled
from warmpipe.remote.sync import hints
from warmpipe.remote.sync.commands import LISTING_PATIENCE_SECONDS, PATIENCE_SECONDS, opener
from warmpipe.remote.trust.signing import Trust
from warmpipe.remote.upkeep.inventory import RemoteInventory, pins_in
from warmpipe.remote.upkeep.removal import Removal
from warmpipe.remote.upkeep.repair import Repair
from warmpipe.store import Store
from warmpipe.store.contents import manifests
from warmpipe.store.tree import Tree
from warmpipe.store.upkeep.backend import Backend, Remedies, UsesKnown
from warmpipe.store.upkeep.folder import FolderBackend
from warmpipe.store.upkeep.inventory import Fault, Inventory
from warmpipe.store.upkeep.plans import Plan, PruneReport
from warmpipe.system.daemons import Result
from warmpipe.system.settings import PathLike


def backend_for_changes(remote: PathLike, local: Store, lock_timeout: float | None) -> Backend:
    """The back end that pins and removes. A folder may be in use, so a cache's rules apply."""
    address = parse_address(remote)
    if not address.kind.is_folder:
        return RemoteBackend(remote, local)
    opener(remote)()  # Raises for a mistyped path, which would look like an empty cache.
    return FolderBackend(Tree(Path(str(address))), lock_timeout, is_remote=True)


class RemoteBackend:
    """A remote. With `trust`, signatures are checked too. A repair restores from `local`."""

    def __init__(self, remote: PathLike, local: Store, trust: Trust | None = None) -> None:
        address = parse_address(remote)
        self.name = str(address)
        self.is_remote = True
        self.uses_known: UsesKnown = "some" if address.kind.notes_use else "none"
        self._remote, self._local, self._trust = remote, local, trust
        self._connect = opener(remote)

    def inspect(self, read: Callable[[Inventory], Result]) -> Result:
        # A check downloads every file, which may take several of the Hub's quotas.
        patience = PATIENCE_SECONDS if self._trust else LISTING_PATIENCE_SECONDS
        return read(RemoteInventory(opener(self._remote, patience)(), self._trust))

    def remove(self, choose: Callable[[Inventory], Plan], *, dry_run: bool) -> PruneReport:
        return Removal(choose, dry_run=dry_run).run(self._connect)

    def pin(self, prefixes: Collection[str]) -> list[str]:
        def attempt(opened: Remote) -> list[str]:
            with opened.claimed("pin") as remote:
                paths = manifests.locate(self.name, prefixes, manifest_paths(remote))
                new = paths.keys() - pins_in(remote)
                remote.change(dict.fromkeys(map(remote_paths.pin, sorted(new)), b""))
            return list(paths)

        return until_settled(self._connect, attempt)

    def unpin(self, prefixes: Collection[str]) -> list[str]:
        def attempt(remote: Remote) -> list[str]:
            pins = pins_in(Careful(remote))
            ids = manifests.locate(self.name, prefixes, [*pins, *manifest_paths(remote)])
            remote.change(dict.fromkeys(map(remote_paths.pin, pins & ids.keys())))
            return list(ids)

        return until_settled(self._connect, attempt)

    def recheck(
        self, survey: Callable[[Inventory], dict[str, Fault]], remedies: Remedies | None
    ) -> dict[str, Fault]:
        def faults_of(remote: Remote) -> dict[str, Fault]:
            return survey(RemoteInventory(remote, self._trust, carefully=True))

        if remedies is None:
            return until_settled(self._connect, faults_of)
        assert self._trust is not None
        repair = Repair(self._local, self._trust, remedies)

        def attempt(opened: Remote) -> dict[str, Fault]:
            # Each repair is a kind of its own, as one might remove what another restores.
            with opened.claimed(f"repair-{os.urandom(8).hex()}") as remote:
                faults = faults_of(remote)
                if faults:
                    repair.mend(remote, faults)
                    faults = faults_of(remote)
                hints.renew(remote, self._connect, own=lambda path: None)
            return faults

        return until_settled(self._connect, attempt)
