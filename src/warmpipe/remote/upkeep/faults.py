"""Downloads a remote's entries, and finds those that nodes can't use."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.manifest import MAX_BLOB_BYTES, BlobRef, Manifest, NewerEntry
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.contract import Reader
from warmpipe.remote.reading import download
from warmpipe.remote.trust import signing
from warmpipe.store.layout import id_of


class Fault(NamedTuple):
    """What is wrong with an entry, or with a blob that no entry names."""

    id: str | None
    reason: str
    manifest: Manifest | None = None
    bad_blobs: frozenset[BlobRef] = frozenset()
    """The blobs that the manifest names, and that are missing or don't match it."""
    bad_files: frozenset[str] = frozenset()
    """The paths of those whose contents don't match their own names."""
    is_damage: bool = True
    """If not, the entry only lacks a trusted signature."""
    is_signed: bool = False


class Survey:
    """The faults of a remote by path: of all its entries and blobs, or `only` of some."""

    def __init__(
        self, remote: Reader, trust: signing.Trust, only: Collection[str] | None = None
    ) -> None:
        self._remote, self._trust = remote, trust
        paths = [p for p in download.manifest_paths(remote) if only is None or p in only]
        self._stored = remote.files(remote_paths.BLOBS)
        self._signed = download.signature_paths(remote.files(remote_paths.SIGNATURES))
        found = [*threads.concurrently(partial(download.manifest_at, remote), paths)]
        sound = (each for each in found if isinstance(each, Manifest))
        named = [*dict.fromkeys(ref for manifest in sound for ref in manifest.blobs.values())]
        # Unused blobs are checked too, because a push reuses any with the right name and size.
        unused = {
            path: BlobRef(id_of(path), min(self._stored[path].size, MAX_BLOB_BYTES))
            for path in sorted(self._stored.keys() - {*map(remote_paths.blob, named)})
            if remote_paths.is_blob(path) and "." not in id_of(path)
            if only is None or path in only
        }
        refs = [*named, *unused.values()]
        self._bad = dict(zip(refs, threads.concurrently(self._blob_fault, refs), strict=True))
        self.entries, self.blobs = len(paths), len(refs)
        faults = threads.concurrently(self._entry_fault, zip(paths, found, strict=True))
        self.faults = {path: fault for path, fault in zip(paths, faults, strict=True) if fault}
        for path, ref in unused.items():
            if error := self._bad[ref]:
                self.faults[path] = Fault(None, f"unused blob {error}")

    def _blob_fault(self, ref: BlobRef) -> CorruptArtifact | None:
        try:
            download.blob(self._remote, ref)
        except CorruptArtifact as error:
            return error
        return None

    def _entry_fault(self, pair: tuple[str, Manifest | CorruptArtifact | None]) -> Fault | None:
        entry_id, found = id_of(pair[0]), pair[1]
        name = f"entry {entry_id[:8]}"
        if found is None or isinstance(found, NewerEntry):
            return None
        if isinstance(found, CorruptArtifact):
            return Fault(entry_id, f"{name}: {found.__cause__}")
        if bad := [ref for ref in found.blobs.values() if self._bad[ref]]:
            files = frozenset(map(remote_paths.blob, filter(self._is_bad_file, bad)))
            return Fault(entry_id, f"{name}: {self._bad[bad[0]]}", found, frozenset(bad), files)
        if self._trust.unsigned:
            return None
        signatures = download.signatures(
            self._remote, self._signed.get(remote_paths.signatures(found))
        )
        signers = signing.verified(found, signatures).keys()
        if signers & self._trust.keys or (signers and not self._trust.names_keys):
            return None
        reason = f"{name} {signing.refusal(signers, signatures)}, so nodes refuse it"
        return Fault(entry_id, reason, found, is_damage=False, is_signed=bool(signers))

    def _is_bad_file(self, ref: BlobRef) -> bool:
        """If only the manifest's size is wrong, the file is sound for the entries that share it."""
        if (file := self._stored.get(remote_paths.blob(ref))) is None:
            return False
        own = BlobRef(ref.digest, min(file.size, MAX_BLOB_BYTES))
        return file.size == ref.size or self._blob_fault(own) is not None
