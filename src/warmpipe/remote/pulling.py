"""Takes a remote's entries into the store, each one whole or not at all."""

from collections import defaultdict
from contextlib import suppress

from warmpipe.errors import CorruptArtifact, UntrustedArtifact
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import download, remote_paths, signing, threads
from warmpipe.remote.backends.contract import Remote
from warmpipe.remote.report import SyncOutcome, SyncTally
from warmpipe.store import Store


class Pull:
    def __init__(
        self, store: Store, remote: Remote, trust: signing.Trust, tally: SyncTally, *, dry_run: bool
    ) -> None:
        self._store = store
        self._remote = remote
        self._trust = trust
        self._tally = tally
        self._dry_run = dry_run

    def run(self, manifests: list[Manifest]) -> None:
        paths = defaultdict(list)
        for path in self._remote.files(remote_paths.SIGNATURES):
            paths[path.rpartition("/")[0]].append(path)
        signatures = threads.concurrently(
            lambda listed: download.signatures(self._remote, listed),
            (paths[remote_paths.signatures(manifest)] for manifest in manifests),
        )
        for manifest, files in zip(manifests, signatures, strict=True):
            try:
                self._tally.record(manifest, self._take(manifest, files))
            except (CorruptArtifact, UntrustedArtifact) as error:
                self._tally.record(manifest, error)

    def _take(self, manifest: Manifest, signatures: list[bytes]) -> SyncOutcome:
        if ours := self._whole(manifest):
            return self._sign(ours, signatures) if ours.blobs == manifest.blobs else "different"
        kept = self._trust.admit(manifest, signatures, self._remote.name)
        held = {}
        for role, ref in manifest.blobs.items():
            with suppress(CorruptArtifact):
                held[role] = self._store.read_blob(ref)
        self._tally.moved.update(ref for role, ref in manifest.blobs.items() if role not in held)
        if self._dry_run:
            return "transferred"
        blobs = download.blobs(self._remote, manifest, held)
        return "transferred" if self._store.publish_signed(manifest, blobs, kept) else "different"

    def _sign(self, ours: Manifest, signatures: list[bytes]) -> SyncOutcome:
        new = set(signing.verified(ours, signatures).values()) - set(self._store.signatures(ours))
        if not self._dry_run:
            for data in new:
                self._store.add_signature(ours, data)
        return "signed" if new else "unchanged"

    def _whole(self, theirs: Manifest) -> Manifest | None:
        with suppress(CorruptArtifact):
            ours = self._store.at(theirs.key)
            return ours if ours and self._store.read(ours) else None
        return None
