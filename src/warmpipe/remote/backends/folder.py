"""A cache folder, as a remote. It is written by the store's rules, so it may be in use."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from warmpipe.errors import RemoteError, StoreError
from warmpipe.remote.backends.contract import RemoteTimeout, Unsettled, Upload
from warmpipe.store import Store, files
from warmpipe.store.layout import KEY_DEPTH
from warmpipe.system import daemons

_OUR_NAME = re.compile(r"[0-9a-f]{2,64}(\.json)?")


class FolderRemote:
    commit: str | None = None

    def __init__(self, root: Path, timeout: float, *, push: bool, public: bool = False) -> None:
        self.name = str(root)
        self._root = root
        try:
            daemons.start(lambda: self._check(push)).result(timeout)
        except TimeoutError:
            raise RemoteTimeout(self.name, timeout) from None

    def files(self, folder: str) -> dict[str, int]:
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

    def add(self, uploads: Sequence[Upload]) -> None:
        # WARMPIPE_MAX_SIZE is about this machine's cache, and must not prune the team's.
        store = Store(self._root, max_size=0)
        with self._access():
            for upload in uploads:
                if not store.publish_signed(upload.manifest, upload.blobs, upload.signatures):
                    raise Unsettled(f"another build reached {self.name} first.")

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

    def _walk(self, folder: str, depth: int) -> Iterator[tuple[str, int]]:
        for child in files.children(self._root / folder, _OUR_NAME):
            path = f"{folder}/{child.name}"
            if not child.is_dir(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    yield path, child.stat().st_size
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
