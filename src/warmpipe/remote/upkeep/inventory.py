"""Reads what a remote holds, with each entry's pin and last use."""

from datetime import UTC, datetime
from functools import cached_property

from warmpipe.errors import WarmpipeError
from warmpipe.keys.entry import Entry
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import remote_paths
from warmpipe.remote.contract import Reader, Remote
from warmpipe.remote.reading import uses
from warmpipe.remote.reading.catalog import Catalog
from warmpipe.remote.reading.proof import Careful
from warmpipe.store.layout import DIGEST, id_of
from warmpipe.store.upkeep.prune import Described

# A folder notes a use when it gets an entry, and that is no node's.
_PUSH_SECONDS = 60


def pins_in(remote: Reader) -> set[str]:
    return {name for name in map(id_of, remote.files(remote_paths.PINS)) if DIGEST.fullmatch(name)}


class Inventory:
    """A remote's manifests, pins and records of use, as they were when it was read."""

    def __init__(self, remote: Remote, *, carefully: bool = False) -> None:
        self.reader = Careful(remote) if carefully else remote
        self.catalog = Catalog(self.reader)
        self.damage: list[WarmpipeError] = []
        self.manifests = self.catalog.manifests(None, self.damage)
        self.pins = pins_in(self.reader)
        self.uses = uses.read(self.reader) if remote.records_use else {}

    @cached_property
    def without_record(self) -> set[str]:
        """The ids of the entries whose use no node has recorded. They may be in use even so."""
        recorded = {each for use in self.uses.values() for each in use.ids}
        return {
            id_of(path)
            for path, file in self.catalog.listed.items()
            if id_of(path) not in recorded
            or not (file.tag or self.last_uses[id_of(path)] > (file.modified or 0) + _PUSH_SECONDS)
        }

    @cached_property
    def last_uses(self) -> dict[str, float]:
        """Each entry's last use, by id. Without a record, it is the upload's time, if known."""
        listed = self.catalog.listed.items()
        times = {id_of(path): file.modified for path, file in listed if file.tag and file.modified}
        for use in self.uses.values():
            times |= {each: max(use.time, times.get(each, 0)) for each in use.ids}
        return times

    def described(self) -> list[Described]:
        return [(self._describe(each), each) for each in self.manifests]

    def _describe(self, manifest: Manifest) -> Entry:
        used = self.last_uses.get(manifest.id)
        last_used = datetime.fromtimestamp(used, UTC) if used else None
        return Entry.from_manifest(manifest, last_used, manifest.id in self.pins)
