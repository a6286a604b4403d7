"""A cache folder, as a remote. It is written by the store's rules, so it may be in use."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

from warmpipe.errors import RemoteError, StoreError
from warmpipe.keys.manifest import Found
from warmpipe.remote.addresses import FolderAddress
from warmpipe.remote.contract import Access, Changes, Listed, Upload
from warmpipe.remote.retries import Unsettled, within
from warmpipe.store import Store, files
from warmpipe.store.contents import pins_and_uses
from warmpipe.store.tree import KEY_DEPTH
from warmpipe.store.upkeep.folder import upkeep_lock

_OUR_NAME = re.compile(r"[0-9a-f]{2,64}(\.json)?|[0-9]{1,18}\.(lease|[0-9]{1,9})")


class FolderRemote:
    commit: str | None = None
    takes_records = True

    def __init__(self, address: FolderAddress, access: Access) -> None:
        self.name, self.kind = str(address), address.kind
        self._root, self._patience = address.root, access.patience
        # WARMPIPE_MAX_SIZE is about this machine's cache, and must not prune the team's.
        self._store = Store(address.root, max_size=0)
        within(access.timeout, self.name, lambda: self._check(access.push))

    def files(self, folder: str) -> dict[str, Listed]:
        with self._access():
            files.refresh(self._root, self._root / folder)
            return dict(self._walk(folder, KEY_DEPTH))

    def read(self, path: str, limit: int) -> bytes | None:
        with self._access():
            for _ in range(2):
                with suppress(FileNotFoundError, NotADirectoryError):
                    return files.read(self._root / path, limit)
                files.refresh(self._root, (self._root / path).parent)
        return None

    @contextmanager
    def claimed(self, work: str, *, among: str = "claims") -> Iterator[Self]:
        """Takes the lock that the folder's own prunes and pins take."""
        with ExitStack() as stack:
            with self._access(), self._store.tree.access("write to"):
                stack.enter_context(upkeep_lock(self._store.tree, self._patience))
            yield self

    def add(self, uploads: Sequence[Upload]) -> None:
        with self._access():
            for upload in uploads:
                entry = Found(upload.manifest, upload.blobs, upload.signatures)
                if not self._store.publish_signed(entry, replace=upload.replaces):
                    raise Unsettled(f"another build reached {self.name} first.")

    def change(self, changes: Changes) -> None:
        with self._access(), self._store.tree.access("write to"):
            for path, data in changes.items():
                if data is None:
                    files.remove(self._root / path)
                else:
                    self._store.tree.write(self._root / path, data, replace=True)

    def create(self, path: str, data: bytes) -> bool:
        with self._access(), self._store.tree.access("write to"):
            return self._store.tree.write(self._root / path, data)

    def note_use(self, ids: Collection[str]) -> None:
        with self._access(), self._store.tree.access("write to"):
            for entry_id in ids:
                pins_and_uses.touch(self._store.tree, entry_id)

    def _check(self, push: bool) -> None:
        with self._access():
            try:
                os.scandir(self._root).close()
            except FileNotFoundError:
                if not push:
                    raise RemoteError(
                        f"there is no folder {self.name}. Check the path and the mount, "
                        "or write hf://owner/repo for a repo."
                    ) from None

    def _walk(self, folder: str, depth: int) -> Iterator[tuple[str, Listed]]:
        for child in files.children(self._root / folder, _OUR_NAME):
            path = f"{folder}/{child.name}"
            if not child.is_dir(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    status = child.stat()
                    yield path, Listed(status.st_size, modified=status.st_mtime)
            elif depth:
                yield from self._walk(path, depth - 1)

    @contextmanager
    def _access(self) -> Iterator[None]:
        try:
            yield
        except (OSError, StoreError) as error:
            # The store's own advice for a system error is about the cache, and would mislead.
            cause = error.__cause__ or error
            raise RemoteError(f"can't use the remote {self.name}: {cause}") from error
