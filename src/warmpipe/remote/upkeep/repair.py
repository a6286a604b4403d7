"""Downloads and checks all of a remote's entries, and repairs them from this cache."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.manifest import BlobRef, Manifest, NewerEntry
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.backends.retries import until_settled
from warmpipe.remote.contract import Remote
from warmpipe.remote.reading import download
from warmpipe.remote.reading.catalog import Catalog
from warmpipe.store import Store
from warmpipe.store.contents import manifests
from warmpipe.store.layout import id_of
from warmpipe.store.upkeep.verify import Problem, VerifyReport

Held = TypeVar("Held")


def verify_remote(store: Store, connect: Callable[[], Remote], repair: bool) -> VerifyReport:
    """Checks a remote. `repair` restores damaged entries from `store`, or else removes them."""
    check = _Check(store, connect())
    if repair:
        until_settled(connect, check.mend)
    problems = [
        Problem(entry_id, f"{reason}{remedy if repair else ''}", repair)
        for entry_id, reason, remedy in check.findings
    ]
    return VerifyReport(
        entries=check.entries, blobs=check.blobs, problems=problems, ok=repair or not problems
    )


class _Check:
    """Finds a remote's damage, and plans the repairs that `mend` then makes."""

    _RESTORED = "; restored from this cache"
    _REMOVED = "; removed, as this cache has no copy"

    def __init__(self, store: Store, remote: Remote) -> None:
        self._store, self._remote = store, remote
        self.findings: list[tuple[str | None, str, str]] = []
        self._restored_blobs: set[BlobRef] = set()
        self._restored: dict[str, Manifest] = {}
        self._removed: set[str] = set()
        paths = download.manifest_paths(remote)
        found = threads.concurrently(lambda path: download.manifest_at(remote, path), paths)
        users: dict[BlobRef, list[Manifest]] = defaultdict(list)
        for path, manifest in zip(paths, found, strict=True):
            if isinstance(manifest, Manifest):
                for ref in set(manifest.blobs.values()):
                    users[ref].append(manifest)
            elif manifest and not isinstance(manifest, NewerEntry):
                self._note_manifest(path, manifest)
        # Check unused blobs too, because a push reuses any blob with the right name and size.
        named = {*map(remote_paths.blob, users)}
        for path, file in remote.files(remote_paths.BLOBS).items():
            if remote_paths.is_blob(path) and path not in named and "." not in id_of(path):
                users[BlobRef(id_of(path), file.size)] = []
        self.entries, self.blobs = len(paths), len(users)
        for ref, fault in zip(users, threads.concurrently(self._fault, users), strict=True):
            if fault:
                self._note_blob(ref, fault, users[ref])

    def mend(self, remote: Remote) -> None:
        for ref in self._restored_blobs:
            remote.change({remote_paths.blob(ref): self._store.read_blob(ref)})
        for path, manifest in self._restored.items():
            signatures = self._store.signatures(manifest)
            blobs = {
                manifest.blobs[role]: data for role, data in self._store.read(manifest).items()
            }
            remote.change({remote_paths.blob(ref): data for ref, data in blobs.items()})
            remote.change({remote_paths.signature(manifest, data): data for data in signatures})
            remote.change({path: manifest.encode()})
        if self._removed:  # A repo refuses to delete a file that it lacks.
            there = remote.files(remote_paths.ENTRIES) | remote.files(remote_paths.BLOBS)
            rewritten = {
                remote_paths.blob(r) for m in self._restored.values() for r in m.blobs.values()
            }
            remote.change(dict.fromkeys((self._removed - rewritten) & there.keys()))
        Catalog(remote).renew_index()

    def _fault(self, ref: BlobRef) -> CorruptArtifact | None:
        try:
            download.blob(self._remote, ref)
        except CorruptArtifact as error:
            return error
        return None

    def _note_manifest(self, path: str, fault: CorruptArtifact) -> None:
        ours = _unless_damaged(lambda: manifests.read(self._store.root / path))
        if ours and _unless_damaged(lambda: self._store.read(ours)):
            self._restored[path] = ours
        else:
            self._removed.add(path)
        remedy = self._RESTORED if path in self._restored else self._REMOVED
        self.findings.append((id_of(path), f"entry {id_of(path)[:8]}: {fault.__cause__}", remedy))

    def _note_blob(self, ref: BlobRef, fault: CorruptArtifact, users: list[Manifest]) -> None:
        paths = {remote_paths.manifest(each.key): each for each in users}
        # One that was pruned or rebuilt while we read is not damaged.
        paths = {p: m for p, m in paths.items() if download.manifest_at(self._remote, p) == m}
        listed = self._remote.files(remote_paths.blob(ref).rpartition("/")[0])
        file = listed.get(remote_paths.blob(ref))
        if not paths and (users or file is None):
            return
        if paths and _unless_damaged(lambda: self._store.read_blob(ref)) is not None:
            self._restored_blobs.add(ref)
        else:
            self._removed |= paths.keys()
            # If only the manifest's size is wrong, the blob stays for the entries that share it.
            if file and (file.size == ref.size or self._fault(BlobRef(ref.digest, file.size))):
                self._removed.add(remote_paths.blob(ref))
        remedy = self._RESTORED if ref in self._restored_blobs else self._REMOVED
        self.findings += [(m.id, f"entry {m.id[:8]}: {fault}", remedy) for m in paths.values()]
        if not paths:
            self.findings.append((None, f"unused blob {fault}", "; removed"))


def _unless_damaged(read: Callable[[], Held]) -> Held | None:
    with suppress(CorruptArtifact):
        return read()
    return None
