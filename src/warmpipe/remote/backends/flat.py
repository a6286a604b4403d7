"""The rules for writing to an object store, where only one file changes at a time."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

from warmpipe.errors import CorruptArtifact, RemoteError
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.backends import claims
from warmpipe.remote.contract import Access, Changes, Listed, Upload
from warmpipe.remote.kinds import Kind
from warmpipe.remote.reading import uses
from warmpipe.remote.retries import Calls, QuotaSpent, RemoteTimeout, Unsettled
from warmpipe.system.daemons import Result


class FlatRemote(ABC):
    """The base of remotes that have no commits, so that the order of writes matters."""

    commit: str | None = None
    kind: Kind
    takes_records = True

    def __init__(self, name: str, access: Access, calls: Calls) -> None:
        self.name, self._access, self._calls = name, access, calls
        self._claim: claims.Claim | None = None

    @abstractmethod
    def files(self, folder: str) -> dict[str, Listed]: ...

    @abstractmethod
    def read(self, path: str, limit: int) -> bytes | None: ...

    @abstractmethod
    def change(self, changes: Changes) -> None: ...

    @abstractmethod
    def create(self, path: str, data: bytes) -> bool | None: ...

    @contextmanager
    def claimed(self, work: str, *, among: str = "claims") -> Iterator[Self]:
        with claims.held(self, work, among, self._access.patience) as claim:
            guarded = copy.copy(self)
            guarded._claim = claim
            yield guarded

    def add(self, uploads: Sequence[Upload]) -> None:
        first = (remote_paths.files_before_manifest(upload) for upload in uploads)
        files = {path: data for each in first for path, data in each.items()}
        # A file that another writer has just brought is not written again. That would need the
        # right to delete on Google Cloud Storage, and store it twice in a versioned bucket.
        created = self._create_all(files)
        self.change(
            {
                path: data
                for path, data in files.items()
                if created[path] is None or not (created[path] or self._holds(path, data))
            }
        )
        new = {remote_paths.manifest(each.manifest.key): each for each in uploads if each.blobs}
        data = {path: upload.manifest.encode() for path, upload in new.items()}
        created = self._create_all({path: data[path] for path in new if not new[path].replaces})
        # With no conditional write the last of two writers may win. Either entry is whole.
        unsure = [path for path in created if created[path] is None]
        taken = {path for path in created if created[path] is False} | self._present(unsure)
        self.change({path: data[path] for path in new if not (created.get(path) or path in taken)})
        if taken:
            raise Unsettled(f"another build reached {self.name} first.")

    def note_use(self, ids: Collection[str]) -> None:
        try:
            self.change(uses.notes(ids))
        except (RemoteTimeout, QuotaSpent):
            raise
        except RemoteError:  # It may have the right to create files, but not to overwrite them.
            self.change(uses.notes(ids, under_a_new_name=True))

    def _write(self, call: Callable[[], Result], size: int = 0) -> Result:
        """Makes a write. Under a claim, no try starts once that has run out."""
        if self._claim is None:
            return self._calls.repeat(call, size, writes=True)
        with self._claim.writing():
            return self._calls.repeat(call, size, writes=True, before=self._claim.check)

    def _create_all(self, files: Mapping[str, bytes]) -> dict[str, bool | None]:
        results = threads.concurrently(lambda path: self.create(path, files[path]), files)
        return dict(zip(files, results, strict=True))

    def _present(self, paths: Collection[str]) -> set[str]:
        """Returns the paths at which there is a file."""
        return {path for path in paths if path in self.files(path.rpartition("/")[0])}

    def _holds(self, path: str, data: bytes) -> bool:
        try:
            return self.read(path, len(data)) == data
        except CorruptArtifact:
            return False
