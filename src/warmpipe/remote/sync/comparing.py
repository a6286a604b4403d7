"""Compares our entries with a remote's, and decides what a push does with each."""

from collections.abc import Mapping
from typing import NamedTuple

from warmpipe.errors import UntrustedArtifact, WarmpipeError
from warmpipe.keys.manifest import BlobRef, Manifest, NewerEntry
from warmpipe.remote import remote_paths
from warmpipe.remote.contract import Reader
from warmpipe.remote.reading import download
from warmpipe.remote.reading.catalog import Catalog
from warmpipe.remote.reading.double_check import Careful
from warmpipe.remote.sync.report import SyncOutcome
from warmpipe.remote.trust import signing
from warmpipe.store.tree import id_of


class Step(NamedTuple):
    ours: Manifest
    target: Manifest
    """The manifest that the remote will have. It keeps its own if that names the same blobs."""
    outcome: SyncOutcome | WarmpipeError
    signatures: list[bytes] = []  # noqa: RUF012
    """Those that the remote lacks."""
    replaces: bool = False
    is_unsigned: bool = False
    """Whether nodes with our settings will refuse it for that."""


class Comparison:
    """The steps of a push. `signatures` has each entry's valid ones, by public key."""

    def __init__(
        self,
        remote: Reader,
        manifests: list[Manifest],
        signatures: Mapping[str, Mapping[bytes, bytes]],
        trust: signing.Trust,
        *,
        carefully: bool = False,
    ) -> None:
        remote = Careful(remote) if carefully else remote
        self._remote, self._trust = remote, trust
        paths = {remote_paths.manifest(manifest.key): manifest for manifest in manifests}
        # Entries are listed first, so that a new one is never seen without its blobs.
        catalog = Catalog(remote, paths.get, believes_index=not carefully)
        blobs = remote.files(remote_paths.BLOBS)
        self._signature_files = remote.files(remote_paths.SIGNATURES)
        self._signed = download.signature_paths(self._signature_files)
        self.file_count = len(catalog.listed) + len(blobs) + len(self._signature_files)
        self.blobs = {BlobRef(id_of(p), blobs[p].size) for p in filter(remote_paths.is_blob, blobs)}
        problems: list[WarmpipeError] = []
        theirs = {manifest.id: manifest for manifest in catalog.manifests(paths, problems)}
        newer = {claims.id for claims in NewerEntry.among(problems)}
        self.steps = [
            Step(ours, ours, "different")
            if ours.id in newer
            else self._step(ours, signatures[ours.id], theirs.get(ours.id), path in catalog.listed)
            for path, ours in paths.items()
        ]

    def _step(
        self, ours: Manifest, signed: Mapping[bytes, bytes], theirs: Manifest | None, exists: bool
    ) -> Step:
        is_whole = theirs is not None and self.blobs.issuperset(theirs.blobs.values())
        target = theirs if theirs and theirs.blobs == ours.blobs else ours
        if theirs and is_whole and target is ours and theirs.blobs != ours.blobs:
            if reason := self._why_it_stays(theirs, signed):
                return Step(ours, theirs, reason)
            is_whole = False
        is_unsigned = not (
            signed or self._trust.unsigned or remote_paths.signatures(target) in self._signed
        )
        if is_unsigned and (self._signed or self._trust.names_keys):
            refusal = UntrustedArtifact(
                f"entry {ours.id[:8]} is not signed, and the nodes of {self._remote.name} take "
                "only signed ones. Give a key with --sign-key or WARMPIPE_SIGN_KEY. If they trust "
                "unsigned entries, set WARMPIPE_TRUST_UNSIGNED=1."
            )
            return Step(ours, target, refusal)
        lacking = [data for data in signed.values() if not self._has_signature(target, data)]
        outcome: SyncOutcome = "signed" if lacking else "unchanged"
        if is_whole:
            return Step(ours, target, outcome, lacking, is_unsigned=is_unsigned)
        return Step(ours, target, "transferred", lacking, exists, is_unsigned)

    def _why_it_stays(
        self, theirs: Manifest, signed: Mapping[bytes, bytes]
    ) -> SyncOutcome | WarmpipeError | None:
        """Another build stays, unless ours is signed and our nodes would refuse that one."""
        if not signed:
            return "different"
        files = download.signatures(self._remote, self._signed.get(remote_paths.signatures(theirs)))
        signers = signing.verified(theirs, files).keys()
        if signers & (signed.keys() | self._trust.keys):
            return "different"
        if signers and remote_paths.pin(theirs.id) in self._remote.files(remote_paths.PINS):
            return UntrustedArtifact(
                f"entry {theirs.id[:8]} is pinned in {self._remote.name} as another build, which "
                "another key signed. Add that key to WARMPIPE_TRUST_KEYS, or run "
                f"`cachectl unpin --remote {self._remote.name} {theirs.id[:8]}` and push again."
            )
        return None

    def _has_signature(self, manifest: Manifest, data: bytes) -> bool:
        file = self._signature_files.get(remote_paths.signature(manifest, data))
        return file is not None and file.size == len(data)
