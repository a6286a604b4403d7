"""Reads what a remote holds, with each entry's pin and last use."""

from datetime import UTC, datetime
from functools import cached_property

from warmpipe.errors import WarmpipeError
from warmpipe.keys.entry import Entry
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import remote_paths
from warmpipe.remote.contract import Remote
from warmpipe.remote.reading import uses
from warmpipe.remote.reading.catalog import Catalog
from warmpipe.store.layout import DIGEST, id_of
from warmpipe.store.upkeep.prune import Described


def pins_in(remote: Remote) -> set[str]:
    return {name for name in map(id_of, remote.files(remote_paths.PINS)) if DIGEST.fullmatch(name)}


class Inventory:
    """A remote's manifests, pins and records of use, as they were when it was read."""

    def __init__(self, remote: Remote) -> None:
        self.catalog = Catalog(remote)
        self.damage: list[WarmpipeError] = []
        self.manifests = self.catalog.manifests(None, self.damage)
        self.pins = pins_in(remote)
        self.uses = uses.read(remote)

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
