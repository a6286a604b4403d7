"""Takes a remote's entries into the store, each one whole or not at all."""

import logging
from contextlib import suppress

from warmpipe.errors import CorruptArtifact, UntrustedArtifact
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.contract import Remote
from warmpipe.remote.reading import download
from warmpipe.remote.sync.report import SyncOutcome, SyncTally
from warmpipe.remote.trust import signing
from warmpipe.store import Store

_log = logging.getLogger("warmpipe")


class Pull:
    """One run of `pull`."""

    def __init__(
        self, store: Store, remote: Remote, trust: signing.Trust, tally: SyncTally, *, dry_run: bool
    ) -> None:
        self._store = store
        self._remote = remote
        self._trust = trust
        self._tally = tally
        self._dry_run = dry_run
        self._signature_paths: dict[str, list[str]] = {}

    def run(self, manifests: list[Manifest]) -> None:
        listed = self._remote.files(remote_paths.SIGNATURES) if manifests else {}
        self._signature_paths = download.signature_paths(listed)
        looks = threads.concurrently(self._look, manifests)
        for theirs, (ours, signatures) in zip(manifests, looks, strict=True):
            try:
                if ours is None:
                    outcome = self._take(theirs, signatures)
                else:
                    is_same = ours.blobs == theirs.blobs
                    outcome = self._sign(ours, signatures) if is_same else "different"
                self._tally.record(theirs, outcome)
            except (CorruptArtifact, UntrustedArtifact) as error:
                if download.manifest_at(self._remote, remote_paths.manifest(theirs.key)):
                    self._tally.record(theirs, error)
                else:
                    _log.warning("entry %s was removed during the pull", theirs.id[:8])

    def _look(self, theirs: Manifest) -> tuple[Manifest | None, list[bytes]]:
        """Returns our own sound entry of this key, if any, and the signatures that we lack."""
        paths = set(self._signature_paths.get(remote_paths.signatures(theirs), ()))
        if ours := self._whole(theirs):
            held = {remote_paths.signature(theirs, data) for data in self._store.signatures(ours)}
            paths = paths - held if ours.blobs == theirs.blobs else set()
        return ours, download.signatures(self._remote, paths)

    def _take(self, manifest: Manifest, signatures: list[bytes]) -> SyncOutcome:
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
