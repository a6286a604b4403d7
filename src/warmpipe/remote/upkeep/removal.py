"""Removes entries from a Hub repo or an object store, and then the files that nothing needs."""

import time
from collections.abc import Callable, Collection
from typing import cast

from warmpipe.errors import WarmpipeError
from warmpipe.keys.manifest import Claims, Manifest, NewerEntry
from warmpipe.remote import remote_paths
from warmpipe.remote.backends.retries import until_settled
from warmpipe.remote.contract import Listed, Remote, Server
from warmpipe.remote.reading.catalog import Catalog
from warmpipe.remote.sync.leases import is_lease
from warmpipe.remote.upkeep.inventory import Inventory, pins_in
from warmpipe.store.contents.blobs import DOOMED
from warmpipe.store.layout import id_of
from warmpipe.store.upkeep.prune import Described, PruneReport, blob_refs
from warmpipe.store.upkeep.sweep import GRACE_SECONDS

Choose = Callable[[Remote, Inventory], Collection[str]]
"""Gives the ids of the entries that are to go."""


class Removal:
    """One run of `rm` or `prune` on a remote."""

    def __init__(self, choose: Choose, *, dry_run: bool) -> None:
        self._choose, self._dry_run = choose, dry_run
        # These are kept between attempts, because a write may take effect and still fail.
        self._removed: dict[str, Described] = {}
        self._freed: dict[str, int] = {}
        self._leftovers: set[str] = set()

    def run(self, connect: Callable[[], Remote]) -> PruneReport:
        return until_settled(connect, lambda remote: self._attempt(cast(Server, remote)))

    def _attempt(self, remote: Server) -> PruneReport:
        inventory = Inventory(remote)
        going = {*self._choose(remote, inventory)} - inventory.pins
        chosen = {path for path in inventory.catalog.listed if id_of(path) in going}
        victims = {remote_paths.manifest(m.key): m for m in inventory.manifests if m.id in going}
        self._forget({each.id for each in inventory.manifests})
        self._removed |= {m.id: (entry, m) for entry, m in inventory.described() if m.id in going}
        self._leftovers |= chosen - victims.keys()
        if chosen and not self._dry_run:
            remote.change(dict.fromkeys(chosen))
            # Pinning writes the pin and then looks for the manifest, so one of us sees the other.
            pinned = pins_in(remote) & self._removed.keys()
            remote.change({p: each.encode() for p, each in victims.items() if each.id in pinned})
            self._forget(pinned)
        kept = [each for each in inventory.manifests if each.id not in self._removed]
        self._sweep(remote, inventory, kept, going)
        removed = (entry for entry, _ in self._removed.values())
        return PruneReport(
            removed=sorted(removed, key=lambda entry: (entry.last_used, entry.id)),
            leftovers=len(self._leftovers),
            freed_bytes=sum(self._freed.values()),
            kept_bytes=sum(ref.size for ref in blob_refs(kept)),
            dry_run=self._dry_run,
        )

    def _forget(self, ids: set[str]) -> None:
        """Takes entries out of the report, because they are still in the remote."""
        self._removed = {each: pair for each, pair in self._removed.items() if each not in ids}

    def _sweep(
        self, remote: Server, inventory: Inventory, kept: list[Manifest], going: set[str]
    ) -> None:
        removed = [manifest for _, manifest in self._removed.values()]
        staying: list[Manifest | Claims] = [
            *kept,
            *(c for c in NewerEntry.among(inventory.damage) if c.id not in going),
        ]
        needed, released = (
            {*map(remote_paths.blob, blob_refs(each))} for each in (staying, removed)
        )
        blobs = {
            path: file.size
            for path, file in remote.files(remote_paths.BLOBS).items()
            if remote_paths.is_blob(path)
            and path not in needed
            and (path in released or path.endswith(DOOMED) or _is_idle(remote, file))
        }
        signed, unsigned = ({*map(remote_paths.signatures, each)} for each in (staying, removed))
        signatures = {
            path: folder in unsigned
            for path, file in remote.files(remote_paths.SIGNATURES).items()
            if remote_paths.is_signature(path)
            and (folder := path.rpartition("/")[0]) not in signed
            and (folder in unsigned or _is_idle(remote, file))
        }
        self._freed |= {
            p: size for p, size in blobs.items() if p.removesuffix(DOOMED) not in needed
        }
        self._leftovers |= {path for path in blobs if path not in released}
        self._leftovers |= {path for path, is_of_removed in signatures.items() if not is_of_removed}
        if self._dry_run:
            return
        known = {remote_paths.manifest(each.key): each for each in kept}

        def needed_now() -> set[str]:
            problems: list[WarmpipeError] = []
            manifests = Catalog(remote, known.get).manifests(None, problems)
            return {*map(remote_paths.blob, blob_refs([*manifests, *NewerEntry.among(problems)]))}

        remote.change(dict.fromkeys([*signatures, *_stale_records(remote, inventory, kept)]))
        if blobs:
            remote.drop_blobs(blobs, needed_now)
        Catalog(remote, known.get).renew_index()


def _stale_records(remote: Remote, inventory: Inventory, kept: list[Manifest]) -> list[str]:
    """The paths of idle leases, and of old records that give no remaining entry its last use."""
    if not remote.records_use:
        return []
    latest = {each.id: inventory.last_uses.get(each.id, 0) for each in kept}
    leases = remote.files(remote_paths.LOCKS).items()
    return [path for path, file in leases if is_lease(path) and _is_idle(remote, file)] + [
        path
        for path, use in inventory.uses.items()
        if time.time() - use.time >= GRACE_SECONDS
        and not any(latest.get(entry_id) == use.time for entry_id in use.ids)
    ]


def _is_idle(remote: Remote, file: Listed) -> bool:
    """Whether no push under way can need the file. In a repo, all of a push arrives at once."""
    return bool(remote.commit) or time.time() - (file.modified or time.time()) >= GRACE_SECONDS
