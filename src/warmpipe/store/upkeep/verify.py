"""Checks every manifest and rehashes every blob, in a cache folder or a remote."""

from collections.abc import Collection, Mapping

import msgspec

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.manifest import MAX_BLOB_BYTES, BlobRef, Manifest, NewerEntry
from warmpipe.store.contents.blobs import DOOMED
from warmpipe.store.tree import id_of
from warmpipe.store.upkeep.backend import Backend, Remedies
from warmpipe.store.upkeep.inventory import Fault, Inventory, Trouble


class Problem(msgspec.Struct, frozen=True):
    id: str | None
    """The entry's id. `None` for a blob that no entry names."""
    reason: str
    repaired: bool


class VerifyReport(msgspec.Struct, frozen=True, kw_only=True):
    entries: int
    blobs: int
    problems: list[Problem]
    ok: bool
    """Whether the cache is sound now."""


def verify(backend: Backend, *, repair: bool) -> VerifyReport:
    """A fault counts only if a second reading finds it again. A writer may have been at work."""
    first = backend.inspect(Survey)
    remedies: Remedies = {}
    left: dict[str, Fault] = {}

    def survey_again(inventory: Inventory) -> dict[str, Fault]:
        return Survey(inventory, first.faults.keys()).faults

    if first.faults:
        left = backend.recheck(survey_again, remedies if repair else None)
    problems = []
    for path in first.faults:
        if path in remedies:
            fault, remedy = remedies[path]
            reason = f"{fault.reason}; {remedy}" if remedy else fault.reason
            if path in left and left[path].reason != fault.reason:
                reason = f"{reason}, but {left[path].reason}"
            problems.append(Problem(fault.id, reason, path not in left))
        elif path in left:
            problems.append(Problem(left[path].id, left[path].reason, False))
    ok = all(problem.repaired for problem in problems)
    return VerifyReport(entries=first.entries, blobs=first.blobs, problems=problems, ok=ok)


class Survey:
    """The faults by path: of all entries and blobs, or `only` of those at some paths."""

    def __init__(self, inventory: Inventory, only: Collection[str] | None = None) -> None:
        paths = [path for path in inventory.paths if only is None or path in only]
        readings = inventory.read_files(paths)
        sound = {path: each for path, each in readings.items() if isinstance(each, Manifest)}
        named = [ref for manifest in sound.values() for ref in manifest.blobs.values()]
        stored = inventory.blob_files()
        # Unused blobs are checked too, because a push reuses any with the right name and size.
        unused = {
            path: ref
            for path, ref in _unnamed(stored, named).items()
            if only is None or path in only
        }
        refs = [*dict.fromkeys([*named, *unused.values()])]
        troubles = dict(zip(refs, inventory.check_blobs(refs), strict=True))

        self.entries, self.blobs = len(paths), len(stored)
        self.faults: dict[str, Fault] = {}
        for path, reading in readings.items():
            if fault := _fault_of(id_of(path), reading, troubles):
                self.faults[path] = fault
        whole = {path: each for path, each in sound.items() if path not in self.faults}
        self.faults |= inventory.objections(whole)
        for path, ref in unused.items():
            if isinstance(troubles[ref], CorruptArtifact):
                reason = f"unused blob {ref.digest[:12]} is damaged"
                self.faults[path] = Fault(None, reason, "damaged")


def _unnamed(stored: Mapping[str, int], named: list[BlobRef]) -> dict[str, BlobRef]:
    digests = {ref.digest for ref in named}
    found = {}
    for path, size in sorted(stored.items()):
        digest = id_of(path).removesuffix(DOOMED)
        if digest not in digests:
            found[path] = BlobRef(digest, min(size, MAX_BLOB_BYTES))
    return found


def _fault_of(
    entry_id: str, reading: Manifest | Trouble, troubles: Mapping[BlobRef, Trouble | None]
) -> Fault | None:
    name = f"entry {entry_id[:8]}"
    if isinstance(reading, NewerEntry):  # Its blobs are checked against their names.
        return None
    if isinstance(reading, OSError):
        return Fault(entry_id, f"{name} can't be read: {reading.strerror}", "unreadable")
    if isinstance(reading, CorruptArtifact):
        # A remote's error also advises this very command. Its cause is the bare reason.
        reason = f"{name}: {reading.__cause__}" if reading.__cause__ else str(reading)
        return Fault(entry_id, reason, "damaged")
    bad = [ref for ref in reading.blobs.values() if troubles[ref]]
    if not bad:
        return None
    trouble = troubles[bad[0]]
    if isinstance(trouble, OSError):
        return _fault_of(entry_id, trouble, troubles)
    return Fault(entry_id, f"{name}: {trouble}", "damaged", reading, frozenset(bad))
