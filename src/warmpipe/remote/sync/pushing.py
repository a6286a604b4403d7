"""Sends a remote the entries that it lacks. Other nodes may be pushing at the same time."""

import logging
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.manifest import BlobRef, Blobs, Manifest
from warmpipe.remote import remote_paths
from warmpipe.remote.backends.retries import until_settled
from warmpipe.remote.contract import Remote, Upload
from warmpipe.remote.reading.catalog import Catalog
from warmpipe.remote.sync.report import SyncOutcome, SyncTally
from warmpipe.remote.trust import signing

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

# The Hub advises about 100 files a commit, and a commit's blobs are held in memory.
FILES_PER_COMMIT = 100
BYTES_PER_COMMIT = 256 << 20
CROWDED_REPO_FILES = 80_000

_log = logging.getLogger("warmpipe")


class Push:
    """One run of `push`. It remembers what has arrived, so that a retry sends only the rest."""

    def __init__(
        self,
        manifests: list[Manifest],
        read: Callable[[Manifest], Blobs],
        signatures: Callable[[Manifest], list[bytes]],
        key: "Ed25519PrivateKey | None",
        tally: SyncTally,
        pins: Collection[str] = (),
    ) -> None:
        self._read_blobs, self._read_signatures = read, signatures
        self._ours = {remote_paths.manifest(manifest.key): manifest for manifest in manifests}
        self._pending = {manifest.id: manifest for manifest in manifests}
        self._key = key
        self._tally = tally
        self._pins = pins
        self._tried: dict[str, tuple[SyncOutcome, list[str]]] = {}  # With the roles of the blobs.

    def run(self, connect: Callable[[], Remote], *, dry_run: bool) -> Remote:
        return until_settled(connect, partial(self._send, dry_run), self._pending.__len__)

    def _send(self, dry_run: bool, remote: Remote) -> Remote:
        for batch in _batches(self._uploads(remote)):
            for upload in batch:
                outcome: SyncOutcome = "transferred" if upload.blobs else "signed"
                self._tried[upload.manifest.id] = outcome, upload.missing
            if not dry_run:
                remote.add(batch)
            for upload in batch:
                self._arrived(upload.manifest)
        if not dry_run:
            if pins := {*map(remote_paths.pin, self._tally.outcomes.keys() & self._pins)}:
                remote.change(dict.fromkeys(pins - remote.files(remote_paths.PINS).keys(), b""))
            if self._tried:
                Catalog(remote, self._ours.get).renew_index()
        return remote

    def _uploads(self, remote: Remote) -> Iterator[Upload]:
        if not self._pending:
            return
        # Entries are listed first, so that a new one is never seen without its blobs.
        catalog = Catalog(remote, self._ours.get)
        files = remote.files(remote_paths.BLOBS) | remote.files(remote_paths.SIGNATURES)
        listed = {path: file.size for path, file in files.items()}
        if remote.commit and (count := len(listed) + len(catalog.listed)) > CROWDED_REPO_FILES:
            _log.warning(
                "%s has %d files, and a repo degrades at 100,000. Run `cachectl prune --remote`, "
                "or move to a bucket: hf://buckets/owner/name.",
                *(remote.name, count),
            )
        paths = (remote_paths.manifest(manifest.key) for manifest in self._pending.values())
        # A damaged manifest is left out here, and so is replaced.
        theirs = {manifest.id: manifest for manifest in catalog.manifests(paths, [])}

        def has(ref: BlobRef) -> bool:
            return listed.get(remote_paths.blob(ref)) == ref.size

        whole = {each.id for each in theirs.values() if all(map(has, each.blobs.values()))}
        for ours in list(self._pending.values()):
            # If the blobs are equal, the remote keeps its manifest and gets signatures for it.
            target = theirs.get(ours.id, ours)
            if target.blobs != ours.blobs:
                if ours.id in whole:
                    self._finish(ours, "different")
                    continue
                target = ours
            signatures = [
                data
                for data in self._signatures(ours)
                if listed.get(remote_paths.signature(target, data)) != len(data)
            ]
            if ours.id in whole and not signatures:
                self._arrived(ours)
            elif ours.id in whole:
                yield Upload(target, {}, [], signatures)
            elif blobs := self._read(ours):
                missing = [role for role, ref in ours.blobs.items() if not has(ref)]
                listed.update((remote_paths.blob(ref), ref.size) for ref in ours.blobs.values())
                replaces = remote_paths.manifest(ours.key) in catalog.listed
                yield Upload(target, blobs, missing, signatures, replaces)

    def _signatures(self, manifest: Manifest) -> list[bytes]:
        files = self._read_signatures(manifest)
        if self._key:
            files.append(signing.sign(manifest, self._key))
        return list(signing.verified(manifest, files).values())

    def _read(self, manifest: Manifest) -> Blobs | None:
        try:
            return self._read_blobs(manifest)
        except CorruptArtifact as error:
            self._finish(manifest, CorruptArtifact(f"{error}. Run `cachectl verify --repair`."))
            return None

    def _arrived(self, manifest: Manifest) -> None:
        """Records an entry that the remote has. If we tried to send it, it counts as sent."""
        outcome, roles = self._tried.get(manifest.id, ("unchanged", []))
        self._tally.moved.update(manifest.blobs[role] for role in roles)
        self._finish(manifest, outcome)

    def _finish(self, manifest: Manifest, outcome: SyncOutcome | CorruptArtifact) -> None:
        self._tally.record(self._pending.pop(manifest.id), outcome)


def _batches(uploads: Iterator[Upload]) -> Iterator[list[Upload]]:
    batch: list[Upload] = []
    files = size = 0
    for upload in uploads:
        count = bool(upload.blobs) + len(upload.missing) + len(upload.signatures)
        if batch and (files + count >= FILES_PER_COMMIT or size >= BYTES_PER_COMMIT):
            yield batch
            batch, files, size = [], 0, 0
        batch.append(upload)
        files += count
        size += sum(map(len, upload.blobs.values()))
    if batch:
        yield batch
