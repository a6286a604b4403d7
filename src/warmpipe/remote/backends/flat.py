"""The rules for writing to an object store, where only one file changes at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence

from warmpipe.remote import remote_paths, threads
from warmpipe.remote.backends.retries import Unsettled
from warmpipe.remote.contract import Changes, Upload
from warmpipe.remote.reading import uses
from warmpipe.store.contents.blobs import DOOMED


class FlatRemote(ABC):
    """The base of remotes that have no commits, so that the order of writes matters."""

    name: str
    commit: str | None = None
    records_use = True

    @abstractmethod
    def change(self, changes: Changes) -> None: ...

    @abstractmethod
    def create(self, path: str, data: bytes) -> bool | None: ...

    @abstractmethod
    def _absent(self, paths: Collection[str]) -> Collection[str]:
        """Returns the paths at which there is no file."""

    @abstractmethod
    def _move(self, targets: Mapping[str, str]) -> None:
        """Renames files, and skips those that are missing."""

    def add(self, uploads: Sequence[Upload]) -> None:
        first = (remote_paths.files_before_manifest(upload) for upload in uploads)
        self.change({path: data for files in first for path, data in files.items()})
        new = {remote_paths.manifest(each.manifest.key): each for each in uploads if each.blobs}
        is_placed = self._place(new)
        # A prune may have removed a blob before it saw the manifest, so write those again.
        blobs = {
            remote_paths.blob(ref): upload.blobs[role]
            for upload in new.values()
            for role, ref in upload.manifest.blobs.items()
        }
        self.change({path: blobs[path] for path in self._absent(blobs)})
        if not is_placed:
            raise Unsettled(f"another build reached {self.name} first.")

    def note_use(self, ids: Collection[str]) -> None:
        self.change(uses.records(ids))

    def drop_blobs(self, paths: Collection[str], needed: Callable[[], Collection[str]]) -> None:
        """Renames, looks for new entries, and only then deletes, as a cache's own prune does."""
        doomed = {f"{path.removesuffix(DOOMED)}{DOOMED}" for path in paths}
        self._move({path: f"{path}{DOOMED}" for path in paths if not path.endswith(DOOMED)})
        spared = doomed & {f"{path}{DOOMED}" for path in needed()}
        self._move({path: path.removesuffix(DOOMED) for path in spared})
        self.change(dict.fromkeys(doomed - spared))

    def _place(self, uploads: Mapping[str, Upload]) -> bool:
        """Writes manifests. Returns false if another writer got one of their names first."""
        data = {path: upload.manifest.encode() for path, upload in uploads.items()}
        fresh = [path for path, upload in uploads.items() if not upload.replaces]
        results = threads.concurrently(lambda path: self.create(path, data[path]), fresh)
        created = dict(zip(fresh, results, strict=True))
        # With no conditional write the last of two writers may win. Either entry is whole.
        free = self._absent([path for path in fresh if created[path] is None])
        self.change({path: data[path] for path in data if path in free or path not in created})
        return all(created[path] or path in free for path in fresh)
