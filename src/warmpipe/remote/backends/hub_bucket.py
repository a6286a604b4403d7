"""A storage bucket on the Hugging Face Hub, as a remote."""

from collections.abc import Collection
from datetime import datetime
from functools import partial
from importlib.metadata import version
from urllib.parse import quote

import msgspec

from warmpipe.errors import RemoteError
from warmpipe.remote.addresses import BucketAddress
from warmpipe.remote.backends import hub_client
from warmpipe.remote.backends.flat import FlatRemote
from warmpipe.remote.backends.hub_calls import HubCalls, NoSuchRepo
from warmpipe.remote.contract import Access, Changes, Listed


class _Row(msgspec.Struct, rename="camel"):
    type: str
    path: str
    size: int = 0
    xet_hash: str = ""
    uploaded_at: datetime | None = None


class BucketRemote(FlatRemote):
    _calls: HubCalls

    def __init__(self, address: BucketAddress, access: Access) -> None:
        if not hub_client.HAS_BUCKETS:
            raise RemoteError(
                f"{address} needs huggingface_hub 1.5 or newer, and this is "
                f"{version('huggingface_hub')}. Upgrade it, or use a repo: hf://owner/repo."
            )
        super().__init__(str(address), access, HubCalls(address, access))
        self.kind = address.kind
        self._id = address.bucket_id
        self._root = f"{address.prefix}/" if address.prefix else ""
        self._api = self._calls.api
        self._exists = True
        if access.only_reads:
            return
        try:
            info = self._calls.repeat(partial(self._api.bucket_info, self._id))
            self.takes_records = info.private is True  # They show what a fleet serves.
        except NoSuchRepo:
            self._exists = False
            if not access.push:
                raise

    def files(self, folder: str) -> dict[str, Listed]:
        if not self._exists:
            return {}
        start = f"{self._root}{folder}"
        url = f"{self._api.endpoint}/api/buckets/{self._id}/tree/{quote(start, safe='')}"
        found = {}
        for row in self._calls.listing(url, _Row):
            if row.type == "file" and row.path.startswith(f"{start}/"):
                modified = row.uploaded_at.timestamp() if row.uploaded_at else None
                found[row.path.removeprefix(self._root)] = Listed(row.size, row.xet_hash, modified)
        return found

    def read(self, path: str, limit: int) -> bytes | None:
        if not self._exists:
            return None
        name = quote(f"{self._root}{path}", safe="")
        return self._calls.download(
            f"{self._api.endpoint}/buckets/{self._id}/resolve/{name}", limit
        )

    def change(self, changes: Changes) -> None:
        if not changes:
            return
        if not self._exists:
            make = partial(
                self._api.create_bucket, self._id, private=not self._access.public, exist_ok=True
            )
            self._calls.repeat(make, writes=True)
            self._exists = True
        paths = {f"{self._root}{path}": data for path, data in changes.items()}
        send = partial(
            self._api.batch_bucket_files,
            self._id,
            add=[(data, path) for path, data in paths.items() if data is not None],
            delete=[path for path, data in paths.items() if data is None],
        )
        self._write(send, sum(len(data or b"") for data in paths.values()))

    def create(self, path: str, data: bytes) -> None:
        """Does nothing, because buckets have no conditional write."""

    def _present(self, paths: Collection[str]) -> set[str]:
        if not paths:
            return set()
        names = [f"{self._root}{path}" for path in paths]
        found = self._calls.repeat(lambda: [*self._api.get_bucket_paths_info(self._id, names)])
        return {file.path.removeprefix(self._root) for file in found}
