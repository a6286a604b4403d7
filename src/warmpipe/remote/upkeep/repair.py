"""Checks that nodes can use each of a remote's entries, and repairs them from this cache."""

import os
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from functools import partial

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.manifest import BlobRef, Manifest
from warmpipe.remote import remote_paths
from warmpipe.remote.contract import Remote
from warmpipe.remote.reading.proof import Careful
from warmpipe.remote.retries import until_settled
from warmpipe.remote.sync import hints
from warmpipe.remote.trust.signing import Trust
from warmpipe.remote.upkeep.faults import Fault, Survey
from warmpipe.remote.upkeep.inventory import pins_in
from warmpipe.store import Store
from warmpipe.store.contents import manifests
from warmpipe.store.upkeep.verify import Problem, VerifyReport

_RESTORED = "restored from this cache"
_REMOVED = "removed, as this cache has no copy"
_PINNED = "kept, as it is pinned. Repair it where it was built, or unpin it"
_UNSIGNED = "kept. Repair it where it was built, with WARMPIPE_SIGN_KEY set"


def verify_remote(
    store: Store, connect: Callable[[], Remote], trust: Trust, pins: Collection[str], repair: bool
) -> VerifyReport:
    """Checks a remote. `repair` restores entries from `store`, or else removes damaged ones.

    A fault counts only if a second, careful reading finds it again. `pins` are this cache's.
    """
    remote = connect()
    survey = Survey(remote, trust)
    check = _Check(store, trust, pins, survey.faults.keys())
    if survey.faults:
        remote = until_settled(connect, partial(check.attempt, repair))
    if repair:
        hints.renew(remote, connect, removed=check.removed, own=lambda path: None)
    problems = [*check.problems.values()]
    ok = all(problem.repaired for problem in problems)
    return VerifyReport(entries=survey.entries, blobs=survey.blobs, problems=problems, ok=ok)


class _Check:
    """Looks again at the files that seemed faulty, and mends those that are."""

    def __init__(
        self, store: Store, trust: Trust, pins: Collection[str], suspects: Collection[str]
    ) -> None:
        self._store, self._trust, self._local_pins, self._suspects = store, trust, pins, suspects
        # These are kept between attempts, because a write may take effect and still fail.
        self._found: dict[str, tuple[Fault, str]] = {}
        self.problems: dict[str, Problem] = {}
        self.removed: list[Manifest] = []

    def attempt(self, repair: bool, opened: Remote) -> Remote:
        # Each repair is a kind of its own, as one might remove what another restores.
        kind = f"repair-{os.urandom(8).hex()}"
        with opened.claimed(kind) if repair else nullcontext(opened) as remote:
            left = Survey(Careful(remote), self._trust, self._suspects).faults
            if repair and left:
                self._mend(remote, left)
                left = Survey(Careful(remote), self._trust, self._suspects).faults
        for path, (fault, remedy) in ({p: (f, "") for p, f in left.items()} | self._found).items():
            if remedy == _RESTORED and path in left:
                remedy = f"{remedy}, but {left[path].reason}"
            reason = f"{fault.reason}; {remedy}" if remedy else fault.reason
            self.problems[path] = Problem(fault.id, reason, path not in left)
        return opened

    def _mend(self, remote: Remote, faults: dict[str, Fault]) -> None:
        pins = pins_in(Careful(remote)) | {*self._local_pins}
        going: set[str] = set()
        staying: set[str] = set()
        for path, fault in faults.items():
            if fault.id is None:
                remedy = "removed"
            elif files := self._restoration(path, fault, fault.id in pins):
                remedy = _RESTORED
            elif fault.is_damage:
                remedy = _PINNED if fault.id in pins else _REMOVED
            else:
                remedy = _UNSIGNED
            self._found[path] = fault, remedy
            if remedy == _RESTORED:
                remote.change({p: data for p, data in files.items() if p != path})
                remote.change({p: data for p, data in files.items() if p == path})
                staying |= files.keys()
            elif remedy in (_PINNED, _UNSIGNED):
                staying |= fault.bad_files
            else:
                going |= {path, *fault.bad_files}
                self.removed += [fault.manifest] if fault.manifest else []
        # A bad blob goes too, or a push would take it for sound, by its name and size.
        for is_wanted in (remote_paths.is_manifest, remote_paths.is_blob):
            remote.change(
                dict.fromkeys(path for path in sorted(going - staying) if is_wanted(path))
            )

    def _restoration(self, path: str, fault: Fault, is_pinned: bool) -> dict[str, bytes]:
        """The files that make the entry usable again, or none if this cache can't give them."""
        theirs = fault.manifest
        if theirs and fault.bad_blobs:
            with suppress(CorruptArtifact):
                return self._blobs(fault.bad_blobs)
        with suppress(CorruptArtifact):
            if not (ours := manifests.read(self._store.root / path)):
                return {}
            signatures = [*self._trust.signed(ours, self._store.signatures(ours)).values()]
            if not (fault.is_damage or signatures):
                return {}
            if theirs and theirs.blobs == ours.blobs:
                return {remote_paths.signature(theirs, data): data for data in signatures}
            if is_pinned and fault.is_signed and not fault.is_damage:
                return {}  # Somebody else's nodes depend on it.
            files = {remote_paths.signature(ours, data): data for data in signatures}
            return files | self._blobs(ours.blobs.values()) | {path: ours.encode()}
        return {}

    def _blobs(self, refs: Collection[BlobRef]) -> dict[str, bytes]:
        return {remote_paths.blob(ref): self._store.read_blob(ref) for ref in refs}
