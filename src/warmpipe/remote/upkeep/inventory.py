"""Reads what a remote holds, with each entry's pin and last use."""

from collections.abc import Collection, Iterable
from functools import partial

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.manifest import BlobRef, Manifest, NewerEntry
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.contract import Reader, Remote
from warmpipe.remote.reading import download, uses
from warmpipe.remote.reading.catalog import Catalog
from warmpipe.remote.reading.double_check import Careful
from warmpipe.remote.trust import signing
from warmpipe.store.tree import DIGEST, id_of
from warmpipe.store.upkeep.inventory import Fault, Inventory, Readings, Trouble
from warmpipe.system.lazy import lazy


def pins_in(remote: Reader) -> set[str]:
    return {name for name in map(id_of, remote.files(remote_paths.PINS)) if DIGEST.fullmatch(name)}


class RemoteInventory(Inventory):
    """A remote as it was listed. `carefully` believes no single reply, and no hint."""

    def __init__(
        self, remote: Remote, trust: signing.Trust | None = None, *, carefully: bool = False
    ) -> None:
        self._reader = Careful(remote) if carefully else remote
        self._catalog = Catalog(self._reader, believes_index=not carefully)
        self._notes_use, self._trust = remote.kind.notes_use, trust
        super().__init__([*self._catalog.listed], pins_in(self._reader))

    @lazy
    def notes(self) -> dict[str, uses.Note]:
        return uses.read(self._reader) if self._notes_use else {}

    @lazy
    def latest(self) -> dict[str, float]:
        """The time of the latest note of each id, and of each graph's digest."""
        times: dict[str, float] = {}
        for note in self.notes.values():
            for name in note.names:
                times[name] = max(note.time, times.get(name, 0))
        return times

    def read(self, paths: list[str]) -> Readings:
        return {**self._catalog.read(paths)}

    def read_files(self, paths: list[str]) -> Readings:
        return {**download.manifests(self._reader, paths)}

    def blobs_of(self, path: str) -> Collection[BlobRef]:
        reading = self.readings.get(path)
        if isinstance(reading, NewerEntry):
            return reading.claims.blobs.values()
        return reading.blobs.values() if isinstance(reading, Manifest) else ()

    def last_use(self, manifest: Manifest) -> float | None:
        file = self._catalog.listed[remote_paths.manifest(manifest.key)]
        # A folder, whose files have no tags, notes the arrival as a use.
        arrived = file.modified if file.tag else None
        times = [arrived, self.latest.get(manifest.id), self.latest.get(manifest.graph)]
        return max(filter(None, times), default=None)

    def has_note_of_use(self, manifest: Manifest) -> bool:
        return manifest.id in self.latest or manifest.graph in self.latest

    def is_discarded(self, path: str, age: float) -> bool:
        """A repair may yet restore it, so it goes only when everything does."""
        return age == 0

    def blob_files(self) -> dict[str, int]:
        listed = self._reader.files(remote_paths.BLOBS)
        return {path: file.size for path, file in listed.items() if remote_paths.is_blob(path)}

    def check_blobs(self, refs: list[BlobRef]) -> Iterable[Trouble | None]:
        return threads.concurrently(partial(damage_of, self._reader), refs)

    def objections(self, whole: dict[str, Manifest]) -> dict[str, Fault]:
        found = {}
        for path, manifest in whole.items():
            if self._catalog.indexed(path) not in (None, manifest):
                reason = f"entry {manifest.id[:8]}: the remote's index gives another manifest"
                found[path] = Fault(manifest.id, reason, "indexed wrongly", manifest)
        if self._trust and not self._trust.unsigned:
            signed = download.signature_paths(self._reader.files(remote_paths.SIGNATURES))
            refusals = threads.concurrently(
                partial(self._refusal, self._trust, signed), whole.values()
            )
            found |= {path: fault for path, fault in zip(whole, refusals, strict=True) if fault}
        return found

    def _refusal(
        self, trust: signing.Trust, signed: dict[str, list[str]], manifest: Manifest
    ) -> Fault | None:
        files = download.signatures(self._reader, signed.get(remote_paths.signatures(manifest)))
        signers = signing.verified(manifest, files).keys()
        if signers & trust.keys or (signers and not trust.names_keys):
            return None
        reason = f"entry {manifest.id[:8]} {signing.refusal(signers, files)}, so nodes refuse it"
        return Fault(manifest.id, reason, "signed by others" if signers else "unsigned", manifest)


def damage_of(remote: Reader, ref: BlobRef) -> CorruptArtifact | None:
    try:
        download.blob(remote, ref)
    except CorruptArtifact as error:
        return CorruptArtifact(str(error))  # The original's frames hold the blob.
    return None
