"""What a push or a pull did."""

from collections.abc import Callable
from typing import Literal

import msgspec

from warmpipe.errors import WarmpipeError
from warmpipe.keys.entry import Entry
from warmpipe.keys.manifest import BlobRef, Manifest
from warmpipe.remote.contract import Remote

Progress = Callable[[int, int], None]
"""Takes the number of entries that are done, and the number in all."""

SyncOutcome = Literal["transferred", "signed", "unchanged", "different"]


class SyncReport(msgspec.Struct, frozen=True, kw_only=True):
    """What was done, or in a dry run would be. These are the fields of `--json`."""

    remote: str
    commit: str | None
    """The Hub commit that a pull read, or that a push left. `None` for other remotes."""
    transferred: list[Entry]
    signed: list[Entry]
    """Entries that were there already, and only got new signatures."""
    unchanged: list[Entry]
    different: list[Entry]
    """Entries for whose key the other side has another build, which it keeps."""
    size_bytes: int
    """The size of the blobs that were transferred."""
    dry_run: bool


class SyncTally:
    """Collects each entry's outcome. A bad entry does not stop the others; `report` raises it."""

    def __init__(self, total: int, progress: Progress | None = None) -> None:
        self.outcomes: dict[str, tuple[SyncOutcome, Entry]] = {}
        self.problems: dict[str, WarmpipeError] = {}
        self.moved: set[BlobRef] = set()
        self._total = total
        self._progress = progress or (lambda done, total: None)
        self._progress(0, total)

    def add(self, manifest: Manifest, outcome: SyncOutcome | WarmpipeError) -> None:
        if isinstance(outcome, WarmpipeError):
            self.problems[manifest.id] = outcome
            self.outcomes.pop(manifest.id, None)
        else:
            self.outcomes[manifest.id] = (outcome, Entry.from_manifest(manifest))
        self._progress(len(self.outcomes) + len(self.problems), self._total)

    def report(self, remote: Remote, damage: list[WarmpipeError], *, dry_run: bool) -> SyncReport:
        def entries(wanted: SyncOutcome) -> list[Entry]:
            return [entry for outcome, entry in self.outcomes.values() if outcome == wanted]

        if problems := [*self.problems.values(), *damage]:
            first, transferred = problems[0], len(entries("transferred"))
            if len(problems) == 1 and not transferred:
                raise first
            counts = f"Entries refused: {len(problems)}. Transferred: {transferred}"
            raise type(first)(f"{first}\n{counts}{' (dry run)' if dry_run else ''}.")
        return SyncReport(
            remote=remote.name,
            commit=remote.commit,
            transferred=entries("transferred"),
            signed=entries("signed"),
            unchanged=entries("unchanged"),
            different=entries("different"),
            size_bytes=sum(ref.size for ref in self.moved),
            dry_run=dry_run,
        )
