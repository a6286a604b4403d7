"""Removes entries from a Hub repo or an object store, and then the files that nothing needs."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext

from warmpipe.keys.manifest import Claims, Manifest, NewerEntry
from warmpipe.remote import remote_paths
from warmpipe.remote.backends.claims import is_claim
from warmpipe.remote.contract import Listed, Remote
from warmpipe.remote.retries import until_settled
from warmpipe.remote.sync import hints
from warmpipe.remote.sync.leases import is_lease
from warmpipe.remote.upkeep.inventory import Inventory
from warmpipe.store.contents.blobs import DOOMED
from warmpipe.store.layout import id_of
from warmpipe.store.upkeep.prune import Described, PruneReport, blob_refs
from warmpipe.store.upkeep.sweep import GRACE_SECONDS

_log = logging.getLogger("warmpipe")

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
        self._kept: list[Manifest] = []

    def run(self, connect: Callable[[], Remote]) -> PruneReport:
        remote = until_settled(connect, self._attempt)
        if not self._dry_run:
            known = {remote_paths.manifest(each.key): each for each in self._kept}
            hints.renew(remote, connect, removed=self._manifests(), own=known.get)
        removed = (entry for entry, _ in self._removed.values())
        return PruneReport(
            removed=sorted(removed, key=lambda entry: (entry.last_used, entry.id)),
            leftovers=len(self._leftovers),
            freed_bytes=sum(self._freed.values()),
            kept_bytes=sum(ref.size for ref in blob_refs(self._kept)),
            dry_run=self._dry_run,
        )

    def _attempt(self, opened: Remote) -> Remote:
        with nullcontext(opened) if self._dry_run else opened.claimed("removal") as remote:
            inventory = Inventory(remote, carefully=True)
            going = {*self._choose(remote, inventory)} - inventory.pins
            self._kept = [each for each in inventory.manifests if each.id not in going]
            for manifest in self._kept:  # An earlier attempt may have chosen it.
                self._removed.pop(manifest.id, None)
            self._removed |= {m.id: (e, m) for e, m in inventory.described() if m.id in going}
            chosen = [path for path in inventory.catalog.listed if id_of(path) in going]
            self._leftovers |= {path for path in chosen if id_of(path) not in self._removed}
            unneeded = self._unneeded(remote, inventory, going)
            if not self._dry_run:
                remote.change(dict.fromkeys(chosen))
                stale = _stale_records(remote, inventory, self._kept)
                remote.change(dict.fromkeys(unneeded + stale))
        return opened

    def _manifests(self) -> list[Manifest]:
        return [manifest for _, manifest in self._removed.values()]

    def _unneeded(self, remote: Remote, inventory: Inventory, going: set[str]) -> list[str]:
        """The paths of the blobs and signatures that no entry will need."""
        newer = [each for each in NewerEntry.among(inventory.damage) if each.id not in going]
        staying: list[Manifest | Claims] = [*self._kept, *newer]
        if {*map(id_of, inventory.catalog.listed)} - going - {each.id for each in staying}:
            _log.warning(
                "%s has an entry that can't be read, and it may need any blob, so all are kept. "
                "Run `cachectl verify --remote %s --repair`, and prune again.",
                *(remote.name, remote.name),
            )
            return []
        both = (staying, self._manifests())
        needed, released = ({*map(remote_paths.blob, blob_refs(each))} for each in both)
        blobs = {
            path: file.size
            for path, file in remote.files(remote_paths.BLOBS).items()
            if remote_paths.is_blob(path)
            and path.removesuffix(DOOMED) not in needed
            and (path in released or _is_idle(remote, file))
        }
        signed, unsigned = ({*map(remote_paths.signatures, each)} for each in both)
        signatures = {
            path: folder in unsigned
            for path, file in remote.files(remote_paths.SIGNATURES).items()
            if remote_paths.is_signature(path)
            and (folder := path.rpartition("/")[0]) not in signed
            and (folder in unsigned or _is_idle(remote, file))
        }
        self._freed |= blobs
        self._leftovers |= {path for path in blobs if path not in released}
        self._leftovers |= {path for path, is_of_removed in signatures.items() if not is_of_removed}
        return [*signatures, *blobs]


def _stale_records(remote: Remote, inventory: Inventory, kept: list[Manifest]) -> list[str]:
    """The paths of idle leases and claims, and of old records that are no entry's last use."""
    if not remote.records_use:
        return []
    latest: dict[str, float] = {}
    for use in inventory.uses.values():
        latest |= {each: max(use.time, latest.get(each, 0)) for each in use.ids}
    staying, locks = {each.id for each in kept}, remote.files(remote_paths.LOCKS).items()
    idle = [p for p, file in locks if (is_lease(p) or is_claim(p)) and _is_idle(remote, file)]
    return idle + [
        path
        for path, use in inventory.uses.items()
        if time.time() - use.time >= GRACE_SECONDS
        and not any(latest[each] == use.time for each in staying.intersection(use.ids))
    ]


def _is_idle(remote: Remote, file: Listed) -> bool:
    """Whether no push that is to be resumed will want the file. A repo has no such files."""
    return bool(remote.commit) or time.time() - (file.modified or time.time()) >= GRACE_SECONDS
