"""Finds the entries that a remote has in some slots, with few requests. It does not judge them.

A file is named by the digest of its key, so it must be read to learn what it holds. But a slot is
mostly one graph under many revisions, and from one of them the name of any other can be computed.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from warmpipe.errors import CacheMiss, WarmpipeError
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.contract import Remote
from warmpipe.remote.reading import download, shortlists
from warmpipe.remote.reading.answers import Answers
from warmpipe.system.daemons import Result

MAX_MANIFESTS_PER_FOLDER = 64


class Search:
    """An open remote, and its recent answers. An answer from before `since` is asked for again."""

    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self._shortlists = Answers(remote.kind.shortlist_seconds)
        self._listings = Answers(remote.kind.listing_seconds)

    def shortlisted(self, key: Key, folders: list[str], since: float) -> list[shortlists.Row]:
        """The rows in these slots, best first."""
        if not self.remote.kind.has_hints:
            return []
        rows = self._rows_by_folder(key, since)
        wanted = [row for folder in folders for row in rows.get(folder, ())]
        return sorted(wanted, key=lambda row: _is_other_revision(row.manifest, key))

    def shortlist(self, key: Key) -> list[shortlists.Row]:
        """All rows of the key's class. A miss has just read them, so this takes no request."""
        return [row for rows in self._rows_by_folder(key, -math.inf).values() for row in rows]

    def of_class(self, key: Key) -> list[Manifest]:
        """Reads every manifest of the key's class, which is cheap only in a folder."""
        paths = download.manifest_paths(self.remote, f"{remote_paths.ENTRIES}/{key.module.family}")
        found = download.manifests(self.remote, paths).values()
        return [each for each in found if isinstance(each, Manifest)]

    def _rows_by_folder(self, key: Key, since: float) -> dict[str, list[shortlists.Row]]:
        path = shortlists.of_class(key.module.class_name)

        def by_folder() -> dict[str, list[shortlists.Row]]:
            found: dict[str, list[shortlists.Row]] = {}
            for row in shortlists.read(self.remote, path):
                found.setdefault(row.manifest.key.folder, []).append(row)
            return found

        return self._shortlists.get(path, by_folder, since)

    def listed(
        self, key: Key, folders: list[str], since: float, problems: list[WarmpipeError]
    ) -> Iterator[list[Manifest]]:
        """The manifests in these slots, a few at a time, best first."""
        slots = self._slots(key, folders, since)
        unread = {path for paths in slots for path in paths}

        def read(paths: Iterable[str]) -> list[Manifest]:
            new = [path for path in dict.fromkeys(paths) if path in unread]
            unread.difference_update(new)
            found = [*threads.concurrently(partial(self._manifest, since=since), new)]
            problems.extend(each for each in found if isinstance(each, WarmpipeError))
            return [each for each in found if isinstance(each, Manifest)]

        if not unread:
            return
        yield read(map(remote_paths.manifest, (key.tuned(), key)))
        step = threads.REQUESTS_AT_ONCE
        for first in range(0, MAX_MANIFESTS_PER_FOLDER, step):
            if not unread:
                return
            found = read(path for paths in slots for path in paths[first : first + step])
            own_keys = (each.key.with_revision(key.model.revision) for each in found)
            found += read(map(remote_paths.manifest, own_keys))
            found.sort(key=lambda each: folders.index(each.key.folder))
            yield sorted(found, key=lambda each: _is_other_revision(each, key))
        if unread:
            problems.append(
                CacheMiss(
                    f"{self.remote.name} has {len(unread)} more entries for this call than a miss "
                    "reads. `cachectl pull --this-machine` looks at them all."
                )
            )

    def signatures(self, manifest: Manifest, since: float) -> list[bytes]:
        folder = remote_paths.signatures(manifest)

        def read() -> list[bytes]:
            return download.signatures(self.remote, self.remote.files(folder))

        return self._remembered(folder, read, since)

    def _slots(self, key: Key, folders: list[str], since: float) -> list[list[str]]:
        """The paths of the manifests in each slot."""
        slots = [f"{remote_paths.ENTRIES}/{folder}" for folder in folders]
        if self.remote.kind.is_folder:
            return [download.manifest_paths(self.remote, slot) for slot in slots]
        # One request then answers for all the sizes of the module.
        module = f"{remote_paths.ENTRIES}/{key.module.folder}"

        def by_slot() -> dict[str, list[str]]:
            found: dict[str, list[str]] = {}
            for path in download.manifest_paths(self.remote, module):
                found.setdefault(path.rpartition("/")[0], []).append(path)
            return found

        listing = self._remembered(module, by_slot, since)
        return [listing.get(slot, []) for slot in slots]

    def _manifest(self, path: str, since: float) -> Manifest | WarmpipeError | None:
        return self._remembered(path, partial(download.manifest_at, self.remote, path), since)

    def _remembered(self, path: str, ask: Callable[[], Result], since: float) -> Result:
        # Under a quota only shortlists are asked for early. Each push adds its entries to those.
        return self._listings.get(path, ask, -math.inf if self.remote.kind.has_quota else since)


def _is_other_revision(manifest: Manifest, key: Key) -> bool:
    return manifest.key.model.revision != key.model.revision
