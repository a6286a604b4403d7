"""Sends a remote the entries that it lacks. Other nodes may be pushing at the same time."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext, suppress
from functools import partial

from warmpipe.errors import CorruptArtifact, WarmpipeError
from warmpipe.keys.manifest import Blobs, Manifest
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.contract import Remote, Upload
from warmpipe.remote.reading import shortlists
from warmpipe.remote.retries import until_settled
from warmpipe.remote.sync import hints
from warmpipe.remote.sync.comparing import Comparison, Step
from warmpipe.remote.sync.report import SyncOutcome, SyncTally
from warmpipe.remote.trust import signing_keys
from warmpipe.remote.trust.signing import Trust

# The Hub advises about 100 files a commit, and a commit's blobs are held in memory.
FILES_PER_COMMIT = 100
BYTES_PER_COMMIT = 256 << 20
CROWDED_REPO_FILES = 80_000

_log = logging.getLogger("warmpipe")


class Push:
    """One run of `push`. Each attempt looks at every entry again, and sends what is missing.

    `read` gives an entry's blobs, or `None` if the entry has been removed meanwhile.
    """

    def __init__(
        self,
        manifests: list[Manifest],
        read: Callable[[Manifest], Blobs | None],
        signatures: Callable[[Manifest], list[bytes]],
        trust: Trust,
        tally: SyncTally,
        pins: Collection[str] = (),
    ) -> None:
        self._read_blobs, self._trust, self._tally, self._pins = read, trust, tally, pins
        self._ours = {remote_paths.manifest(manifest.key): manifest for manifest in manifests}
        self._signatures = {each.id: trust.signed(each, signatures(each)) for each in manifests}
        self._tried: dict[str, tuple[SyncOutcome, list[str]]] = {}  # With the roles of the blobs.
        self._there: list[Step] = []

    def run(self, connect: Callable[[], Remote], *, dry_run: bool) -> Remote:
        if not self._ours:
            return connect()
        attempt = partial(self._attempt, connect, dry_run)
        remote = until_settled(connect, attempt, self._tally.outcomes.__len__)
        if unsigned := sum(step.is_unsigned for step in self._there):
            _log.warning(
                "nodes will refuse the unsigned entries (%d) in %s, unless they trust unsigned "
                "ones. To sign them, push with --sign-key or WARMPIPE_SIGN_KEY.",
                *(unsigned, remote.name),
            )
        return remote

    def _attempt(self, connect: Callable[[], Remote], dry_run: bool, opened: Remote) -> Remote:
        with nullcontext(opened) if dry_run else opened.claimed(self._kind()) as remote:
            self._there.clear()
            for batch in _batches(self._uploads(remote)):
                for upload, _ in batch:
                    outcome: SyncOutcome = "transferred" if upload.blobs else "signed"
                    self._tried[upload.manifest.id] = outcome, upload.missing
                if not dry_run:
                    remote.add([upload for upload, _ in batch])
                for _, step in batch:
                    self._arrived(step)
            if dry_run:
                return remote
            if pins := {*map(remote_paths.pin, self._tally.outcomes.keys() & self._pins)}:
                new = pins - remote.files(remote_paths.PINS).keys()
                remote.change(dict.fromkeys(sorted(new), b""))
            # Under the claim, or a shortlist could gain an entry that was removed just before.
            own = self._ours.get if self._tried else None
            return hints.renew(remote, connect, added=self._rows(), own=own)

    def _kind(self) -> str:
        """Pushes that sign alike may overlap. Others could undo each other's replacements."""
        if key := self._trust.own:
            return f"push-{signing_keys.fingerprint(key.public_key().public_bytes_raw())}"
        return "mirror" if any(self._signatures.values()) else "push"

    def _uploads(self, remote: Remote) -> Iterator[tuple[Upload, Step]]:
        pending = [each for each in self._ours.values() if each.id not in self._tally.problems]
        found = Comparison(remote, pending, self._signatures, self._trust)
        if any(step.replaces for step in found.steps):
            found = Comparison(remote, pending, self._signatures, self._trust, carefully=True)
        if remote.commit and found.file_count > CROWDED_REPO_FILES:
            _log.warning(
                "%s has %d files, and a repo degrades at 100,000. Run `cachectl prune --remote`, "
                "or move to a bucket: hf://buckets/owner/name.",
                *(remote.name, found.file_count),
            )
        for step in found.steps:
            ours, target = step.ours, step.target
            if isinstance(step.outcome, WarmpipeError) or step.outcome == "different":
                self._tally.add(ours, step.outcome)
            elif step.outcome == "unchanged":
                self._arrived(step)
            elif step.outcome == "signed":
                yield Upload(target, {}, [], step.signatures), step
            elif blobs := self._read(ours):
                if step.replaces and target is ours:
                    _log.warning(
                        "replacing entry %s in %s, which is damaged or has no trusted signature",
                        *(ours.id[:8], remote.name),
                    )
                missing = [role for role, ref in ours.blobs.items() if ref not in found.blobs]
                found.blobs.update(ours.blobs.values())
                yield Upload(target, blobs, missing, step.signatures, step.replaces), step

    def _read(self, manifest: Manifest) -> Blobs | None:
        try:
            return self._read_blobs(manifest)
        except CorruptArtifact as error:
            self._tally.add(manifest, CorruptArtifact(f"{error}. Run `cachectl verify --repair`."))
            return None

    def _arrived(self, step: Step) -> None:
        """Records an entry that the remote has. If we tried to send it, it counts as sent."""
        outcome, roles = self._tried.get(step.ours.id, ("unchanged", []))
        self._tally.moved.update(step.ours.blobs[role] for role in roles)
        self._tally.add(step.ours, outcome)
        self._there.append(step)

    def _rows(self) -> Iterator[shortlists.Row]:
        """What was sent. A push for few shortlists offers the rest too, and so mends them."""
        paths = {path for step in self._there for path in shortlists.naming(step.target)}
        for ours, target, *_ in self._there:
            if ours.id in self._tried or len(paths) <= threads.REQUESTS_AT_ONCE:
                with suppress(CorruptArtifact):
                    signatures = [*self._signatures[ours.id].values()]
                    if blobs := self._read_blobs(ours):
                        yield shortlists.Row(target, signatures, blobs["interface"])


def _batches(uploads: Iterator[tuple[Upload, Step]]) -> Iterator[list[tuple[Upload, Step]]]:
    batch: list[tuple[Upload, Step]] = []
    files = size = 0
    for upload, step in uploads:
        count = bool(upload.blobs) + len(upload.missing) + len(upload.signatures)
        if batch and (files + count >= FILES_PER_COMMIT or size >= BYTES_PER_COMMIT):
            yield batch
            batch, files, size = [], 0, 0
        batch.append((upload, step))
        files += count
        size += sum(map(len, upload.blobs.values()))
    if batch:
        yield batch
