"""Removes entries from a Hub repo or an object store, and then the files that nothing needs."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext

from warmpipe.keys.manifest import Claims, Manifest
from warmpipe.remote import remote_paths
from warmpipe.remote.backends.claims import is_claim
from warmpipe.remote.contract import Listed, Remote
from warmpipe.remote.retries import until_settled
from warmpipe.remote.sync import hints
from warmpipe.remote.sync.leases import is_lease
from warmpipe.remote.upkeep.inventory import RemoteInventory
from warmpipe.store.contents.blobs import DOOMED
from warmpipe.store.upkeep.inventory import Described, Inventory
from warmpipe.store.upkeep.plans import Plan, PruneReport, blob_refs
from warmpipe.store.upkeep.sweep import GRACE_SECONDS

_log = logging.getLogger("warmpipe")


class Removal:
    """One run of `rm` or `prune` on a remote."""

    def __init__(self, choose: Callable[[Inventory], Plan], *, dry_run: bool) -> None:
        self._choose, self._dry_run = choose, dry_run
        # These are kept between attempts, because a write may take effect and still fail.
        self._removed: dict[str, Described] = {}
        self._freed: dict[str, int] = {}
        self._leftovers: set[str] = set()
        self._kept: dict[str, Manifest] = {}
        self._kept_bytes = 0

    def run(self, connect: Callable[[], Remote]) -> PruneReport:
        remote = until_settled(connect, self._attempt)
        if not self._dry_run:
            hints.renew(remote, connect, own=self._kept.get)
        removed = (entry for entry, _ in self._removed.values())
        return PruneReport(
            removed=sorted(removed, key=lambda entry: (entry.last_used, entry.id)),
            leftovers=len(self._leftovers),
            freed_bytes=sum(self._freed.values()),
            kept_bytes=self._kept_bytes,
            dry_run=self._dry_run,
        )

    def _attempt(self, opened: Remote) -> Remote:
        with nullcontext(opened) if self._dry_run else opened.claimed("removal") as remote:
            inventory = RemoteInventory(remote, carefully=True)
            plan = self._choose(inventory)
            victims = {remote_paths.manifest(pair[1].key): pair for pair in plan.victims}
            going = {*victims, *plan.damaged}
            staying = {path: each for path, each in inventory.owners().items() if path not in going}
            self._note(plan, victims, staying)
            unneeded = []
            if {*inventory.paths} <= going | staying.keys():
                unneeded += self._unneeded_blobs(remote, staying.values())
                unneeded += self._unneeded_signatures(remote, staying.values())
            else:
                _warn_of_unreadable(remote)
            if not self._dry_run:
                # Nodes take what a shortlist offers without looking for its manifest.
                hints.withdraw(remote, self._manifests())
                remote.change(dict.fromkeys(sorted(going)))
                unneeded += _idle_locks(remote) + _stale_notes(inventory, self._kept.values())
                remote.change(dict.fromkeys(unneeded))
        return opened

    def _note(
        self, plan: Plan, victims: dict[str, Described], staying: dict[str, Manifest | Claims]
    ) -> None:
        self._kept = {path: each for path, each in staying.items() if isinstance(each, Manifest)}
        self._kept_bytes = sum(ref.size for ref in plan.kept)
        for path in staying:  # An earlier attempt may have chosen it.
            self._removed.pop(path, None)
        self._removed |= victims
        self._leftovers.update(plan.damaged)

    def _manifests(self) -> list[Manifest]:
        return [manifest for _, manifest in self._removed.values()]

    def _unneeded_blobs(self, remote: Remote, staying: Collection[Manifest | Claims]) -> list[str]:
        needed = {*map(remote_paths.blob, blob_refs(staying))}
        released = {*map(remote_paths.blob, blob_refs(self._manifests()))}
        sizes = {
            path: file.size
            for path, file in remote.files(remote_paths.BLOBS).items()
            if remote_paths.is_blob(path)
            and path.removesuffix(DOOMED) not in needed
            and (path in released or _is_idle(remote, file))
        }
        self._freed |= sizes
        self._leftovers |= sizes.keys() - released
        return [*sizes]

    def _unneeded_signatures(
        self, remote: Remote, staying: Collection[Manifest | Claims]
    ) -> list[str]:
        needed = {*map(remote_paths.signatures, staying)}
        released = {*map(remote_paths.signatures, self._manifests())}
        found = []
        for path, file in remote.files(remote_paths.SIGNATURES).items():
            folder = path.rpartition("/")[0]
            if folder in needed or not remote_paths.is_signature(path):
                continue
            if folder in released:
                found.append(path)
            elif _is_idle(remote, file):
                found.append(path)
                self._leftovers.add(path)
        return found


def _warn_of_unreadable(remote: Remote) -> None:
    _log.warning(
        "%s has an entry that can't be read, and it may need any blob, so all are kept. "
        "Run `cachectl verify --remote %s --repair`, and prune again.",
        remote.name,
        remote.name,
    )


def _idle_locks(remote: Remote) -> list[str]:
    """The paths of the leases and claims that have long ended. A repo has none."""
    if remote.kind.has_commits:
        return []
    listed = remote.files(remote_paths.LOCKS)
    ours = (path for path in listed if is_lease(path) or is_claim(path))
    return [path for path in ours if _is_idle(remote, listed[path])]


def _stale_notes(inventory: RemoteInventory, kept: Collection[Manifest]) -> list[str]:
    """The paths of the old notes that give no entry's last use."""
    wanted = {each.id for each in kept} | {each.graph for each in kept}
    stale = []
    for path, note in inventory.notes.items():
        names = wanted.intersection(note.names)
        is_last = any(inventory.latest[name] == note.time for name in names)
        if not is_last and time.time() - note.time >= GRACE_SECONDS:
            stale.append(path)
    return stale


def _is_idle(remote: Remote, file: Listed) -> bool:
    """Whether no push that is to be resumed will want the file. A repo has no such files."""
    return bool(remote.commit) or time.time() - (file.modified or time.time()) >= GRACE_SECONDS
