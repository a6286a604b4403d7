"""Takes a remote's entries into the store, each one whole or not at all."""

import logging
from collections.abc import Callable
from contextlib import suppress

from warmpipe.errors import CorruptArtifact, UntrustedArtifact, WarmpipeError
from warmpipe.keys.manifest import Found, Manifest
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
        self,
        store: Store,
        remote: Remote,
        trust: signing.Trust,
        tally: SyncTally,
        *,
        replace: bool,
        dry_run: bool,
    ) -> None:
        self._store = store
        self._remote = remote
        self._trust = trust
        self._tally = tally
        self._replace, self._dry_run = replace, dry_run
        self._signature_paths: dict[str, list[str]] = {}

    def run(self, manifests: list[Manifest], is_wanted: Callable[[Manifest], bool]) -> None:
        listed = self._remote.files(remote_paths.SIGNATURES) if manifests else {}
        self._signature_paths = download.signature_paths(listed)
        looks = threads.concurrently(self._look, manifests)
        for theirs, look in zip(manifests, looks, strict=True):
            outcome = self._copy(theirs, *look)
            if isinstance(outcome, WarmpipeError):
                # The entry may have gone since it was listed, or the index may be wrong about it.
                actual = download.manifest_at(self._remote, remote_paths.manifest(theirs.key))
                if actual is None:
                    _log.warning("entry %s was removed during the pull", theirs.id[:8])
                    continue
                if isinstance(actual, Manifest) and actual != theirs and is_wanted(actual):
                    theirs, outcome = actual, self._copy(actual, *self._look(actual))
            self._tally.add(theirs, outcome)

    def _copy(
        self, theirs: Manifest, ours: Manifest | None, signatures: list[bytes]
    ) -> SyncOutcome | WarmpipeError:
        try:
            if ours is None:
                return self._take(theirs, signatures)
            return self._sign(ours, signatures) if ours.blobs == theirs.blobs else "different"
        except (CorruptArtifact, UntrustedArtifact) as error:
            return error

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
        is_stored = self._store.publish_signed(Found(manifest, blobs, kept), replace=self._replace)
        return "transferred" if is_stored else "different"

    def _sign(self, ours: Manifest, signatures: list[bytes]) -> SyncOutcome:
        new = set(signing.verified(ours, signatures).values()) - set(self._store.signatures(ours))
        if not self._dry_run:
            for data in new:
                self._store.add_signature(ours, data)
        return "signed" if new else "unchanged"

    def _whole(self, theirs: Manifest) -> Manifest | None:
        with suppress(CorruptArtifact):
            ours = self._store.at(theirs.key)
            if ours and not (self._replace and ours.blobs != theirs.blobs):
                self._store.read(ours)
                return ours
        return None
