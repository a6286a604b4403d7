"""Mends a remote's faults: restores entries from this cache, or else removes damaged ones."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.manifest import MAX_BLOB_BYTES, BlobRef
from warmpipe.remote import remote_paths
from warmpipe.remote.contract import Reader, Remote
from warmpipe.remote.reading.double_check import Careful
from warmpipe.remote.sync import hints
from warmpipe.remote.trust.signing import Trust
from warmpipe.remote.upkeep.inventory import damage_of, pins_in
from warmpipe.store import Store
from warmpipe.store.contents import manifests
from warmpipe.store.upkeep.backend import Remedies
from warmpipe.store.upkeep.inventory import Fault

_RESTORED = "restored from this cache"
_REMOVED = "removed, as this cache has no copy"
_PINNED = "kept, as it is pinned. Repair it where it was built, or unpin it"
_UNSIGNED = "kept. Repair it where it was built, with WARMPIPE_SIGN_KEY set"


class Repair:
    """One run of `verify --repair`. It notes a remedy first, as a write may land and still fail."""

    def __init__(self, store: Store, trust: Trust, remedies: Remedies) -> None:
        self._store, self._trust, self._remedies = store, trust, remedies

    def mend(self, remote: Remote, faults: dict[str, Fault]) -> None:
        reader = Careful(remote)
        pins = pins_in(reader) | self._store.pins()
        sizes = {path: file.size for path, file in reader.files(remote_paths.BLOBS).items()}
        going: set[str] = set()
        staying: set[str] = set()
        for path, fault in faults.items():
            if fault.id is None:
                self._remedies[path] = fault, "removed"
                going.add(path)
            elif fault.kind == "indexed wrongly":
                self._remedies[path] = fault, "the index is made anew"
                going.add(remote_paths.INDEX)
            elif files := self._restoration(path, fault, fault.id in pins):
                self._remedies[path] = fault, _RESTORED
                _write(remote, files, last=path)
                staying |= files.keys()
            elif fault.kind != "damaged":
                self._remedies[path] = fault, _UNSIGNED
            elif fault.id in pins:
                self._remedies[path] = fault, _PINNED
                staying.update(map(remote_paths.blob, fault.bad_blobs))
            else:
                self._remedies[path] = fault, _REMOVED
                # A bad blob goes too, or a push would take it for sound, by its name and size.
                going.update([path, *_bad_files(reader, fault.bad_blobs, sizes)])
        removed = [faults[path].manifest for path in going & faults.keys()]
        hints.withdraw(remote, [*filter(None, removed)])
        paths = sorted(going - staying)
        remote.change({path: None for path in paths if remote_paths.is_manifest(path)})
        remote.change({path: None for path in paths if not remote_paths.is_manifest(path)})

    def _restoration(self, path: str, fault: Fault, is_pinned: bool) -> dict[str, bytes]:
        """The files that make the entry usable again, or none if this cache can't give them."""
        if fault.bad_blobs:
            with suppress(CorruptArtifact):
                return self._blobs(fault.bad_blobs)
        with suppress(CorruptArtifact):
            return self._own_build(path, fault, is_pinned)
        return {}

    def _own_build(self, path: str, fault: Fault, is_pinned: bool) -> dict[str, bytes]:
        ours, theirs = manifests.read(self._store.root / path), fault.manifest
        if ours is None:
            return {}
        signatures = [*self._trust.signed(ours, self._store.signatures(ours)).values()]
        if fault.kind != "damaged" and not signatures:
            return {}
        if theirs and theirs.blobs == ours.blobs:
            return {remote_paths.signature(theirs, data): data for data in signatures}
        if is_pinned and fault.kind == "signed by others":
            return {}  # Somebody else's nodes depend on it.
        files = {remote_paths.signature(ours, data): data for data in signatures}
        return files | self._blobs(ours.blobs.values()) | {path: ours.encode()}

    def _blobs(self, refs: Collection[BlobRef]) -> dict[str, bytes]:
        return {remote_paths.blob(ref): self._store.read_blob(ref) for ref in refs}


def _write(remote: Remote, files: dict[str, bytes], *, last: str) -> None:
    remote.change({path: data for path, data in files.items() if path != last})
    if last in files:
        remote.change({last: files[last]})


def _bad_files(remote: Reader, refs: Collection[BlobRef], sizes: dict[str, int]) -> Iterator[str]:
    """The paths of those blobs that don't match their own names.

    If only the manifest's size is wrong, the file is sound for the entries that share it.
    """
    for ref in refs:
        path = remote_paths.blob(ref)
        if path not in sizes:
            continue
        as_stored = BlobRef(ref.digest, min(sizes[path], MAX_BLOB_BYTES))
        if as_stored == ref or damage_of(remote, as_stored):
            yield path
