"""What a cache folder or a remote holds, as upkeep sees it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.entry import Entry
from warmpipe.keys.manifest import BlobRef, Claims, Manifest, NewerEntry
from warmpipe.system.lazy import lazy

Described = tuple[Entry, Manifest]
Trouble = CorruptArtifact | OSError
"""Why a file can't be used. An `OSError`, such as a lack of rights, is not damage."""
Readings = dict[str, Manifest | Trouble]
"""Manifests by path. One that has vanished is left out."""


class Fault(NamedTuple):
    """What is wrong with an entry, or with a blob that no entry names."""

    id: str | None
    reason: str
    kind: Literal["damaged", "unreadable", "unsigned", "signed by others", "indexed wrongly"]
    manifest: Manifest | None = None
    bad_blobs: frozenset[BlobRef] = frozenset()
    """The blobs that the manifest names, and that are missing or don't match it."""


class Inventory(ABC):
    """The paths of the manifests, and the pinned ids. The rest is read when it is needed."""

    def __init__(self, paths: list[str], pins: set[str]) -> None:
        self.paths, self.pins = paths, pins

    @abstractmethod
    def read(self, paths: list[str]) -> Readings: ...

    @abstractmethod
    def blobs_of(self, path: str) -> Collection[BlobRef]:
        """The blobs that a manifest names. This may be quicker than reading it."""

    @abstractmethod
    def last_use(self, manifest: Manifest) -> float | None:
        """When the entry or its graph was last used, or else when it arrived, if that is known."""

    @abstractmethod
    def has_note_of_use(self, manifest: Manifest) -> bool:
        """Whether it is known to have been used since it arrived."""

    @abstractmethod
    def is_discarded(self, path: str, age: float) -> bool:
        """Whether this damaged manifest goes in a prune of what is `age` seconds old."""

    @abstractmethod
    def blob_files(self) -> dict[str, int]:
        """The size of each blob's file, by its path."""

    @abstractmethod
    def check_blobs(self, refs: list[BlobRef]) -> Iterable[Trouble | None]:
        """Hashes each blob, and gives what is wrong with it."""

    def read_files(self, paths: list[str]) -> Readings:
        """Like `read`, but never takes a copy for the file itself."""
        return self.read(paths)

    def objections(self, whole: dict[str, Manifest]) -> dict[str, Fault]:
        """The faults of undamaged entries, by path. Only a remote has such faults."""
        return {}

    def warning(self, path: str, trouble: Trouble) -> str:
        """What a listing says of a manifest that it leaves out."""
        return str(trouble)

    @lazy
    def readings(self) -> Readings:
        return self.read(self.paths)

    @lazy
    def described(self) -> list[Described]:
        sound = (each for each in self.readings.values() if isinstance(each, Manifest))
        return [self.describe(each) for each in sound]

    def describe(self, manifest: Manifest) -> Described:
        used = self.last_use(manifest)
        last_used = datetime.fromtimestamp(used, UTC) if used else None
        return Entry.from_manifest(manifest, last_used, manifest.id in self.pins), manifest

    def owners(self) -> dict[str, Manifest | Claims]:
        """By path, the manifests that say which files they need. A newer release's do too."""
        found: dict[str, Manifest | Claims] = {}
        for path, reading in self.readings.items():
            if isinstance(reading, Manifest):
                found[path] = reading
            elif isinstance(reading, NewerEntry):
                found[path] = reading.claims
        return found
