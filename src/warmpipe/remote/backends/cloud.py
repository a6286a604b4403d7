"""A prefix in S3, Google Cloud Storage or Azure Blob Storage, as a remote."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from warmpipe.errors import RemoteError
from warmpipe.remote import threads
from warmpipe.remote.addresses import CloudAddress
from warmpipe.remote.backends import cloud_errors, cloud_requests
from warmpipe.remote.backends.flat import FlatRemote
from warmpipe.remote.backends.retries import Calls
from warmpipe.remote.contract import Access, Changes, Listed

MAX_LISTED_FILES = 2_000_000

# One call fetches all the pages of a listing, so it gets the time of a download this large.
_LISTING_BYTES = 32 << 20


class CloudRemote(FlatRemote, Calls):
    def __init__(self, address: CloudAddress, access: Access) -> None:
        super().__init__(str(address), access)
        self.name, self._address = str(address), address
        self._send = self.repeat(partial(cloud_requests.sender, address, access.timeout))

    def files(self, folder: str) -> dict[str, Listed]:
        rows = self._ask("list", folder, MAX_LISTED_FILES, size=_LISTING_BYTES)
        return {path: Listed(*facts) for path, *facts in rows}

    def read(self, path: str, limit: int) -> bytes | None:
        data: bytes | None = self._ask("get", path, limit, size=limit)
        return data

    def change(self, changes: Changes) -> None:
        def apply(path: str) -> None:
            if (data := changes[path]) is None:
                self._ask("delete", path, writes=True)
            else:
                self._ask("put", path, data, size=len(data) * threads.REQUESTS_AT_ONCE, writes=True)

        list(threads.concurrently(apply, changes))

    def create(self, path: str, data: bytes) -> bool | None:
        created: bool | None = self._ask("create", path, data, writes=True)
        return created

    def _absent(self, paths: Collection[str]) -> Collection[str]:
        found = threads.concurrently(partial(self._ask, "exists"), paths)
        return {path for path, exists in zip(paths, found, strict=True) if not exists}

    def _move(self, targets: Mapping[str, str]) -> None:
        move = partial(self._ask, "move", writes=True)
        list(threads.concurrently(lambda source: move(source, targets[source]), targets))

    def _ask(self, verb: str, *arguments: object, size: int = 0, writes: bool = False) -> Any:
        return self.repeat(partial(self._send, verb, *arguments), size, writes=writes)

    def _translate(self, error: Exception) -> RemoteError:
        return cloud_errors.translate(self._address, self._access, error)
