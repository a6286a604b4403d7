"""Gets all of a remote's manifests with few requests.

The listing says which entries there are, and gives each file a tag. A manifest is downloaded only
if neither our own copy nor the remote's index has the contents that go with its tag.
"""

import gzip
import hashlib
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec

from warmpipe.errors import CorruptArtifact, WarmpipeError
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import remote_paths
from warmpipe.remote.contract import Listed, Reader
from warmpipe.remote.reading import download

MAX_INDEX_BYTES = 16 << 20
MAX_UNPACKED_INDEX_BYTES = 256 << 20

# Up to this many manifests are downloaded one by one, which is as quick as using the index.
_FEW = 8

Own = Callable[[str], Manifest | None]
"""Our own copy of the manifest at a path."""


class _Row(msgspec.Struct, array_like=True):
    size: int
    tag: str
    manifest: msgspec.Raw


class Catalog:
    """The manifests of a remote as it was listed."""

    def __init__(self, remote: Reader, own: Own = lambda path: None) -> None:
        self._remote, self._own = remote, own
        files = remote.files(remote_paths.ENTRIES)
        self.listed = {
            path: files[path] for path in sorted(filter(remote_paths.is_manifest, files))
        }
        self._index: dict[str, _Row] | None = None

    def manifests(
        self, paths: Iterable[str] | None, problems: list[WarmpipeError]
    ) -> list[Manifest]:
        """The manifests at `paths`, or all for `None`. Damaged ones are added to `problems`."""
        wanted = [*self.listed] if paths is None else [p for p in paths if p in self.listed]
        found = {path: each for path in wanted if (each := self._own_copy(path))}
        if sum(path not in found and bool(self.listed[path].tag) for path in wanted) > _FEW:
            found |= {p: each for p in wanted if p not in found and (each := self._indexed(p))}
        rest = download.manifests(self._remote, [p for p in wanted if p not in found], problems)
        found |= {remote_paths.manifest(manifest.key): manifest for manifest in rest}
        return [found[path] for path in wanted if path in found]

    def new_index(self) -> dict[str, bytes]:
        """The index by its path, if the remote's is far behind."""
        if not (tagged := [path for path, file in self.listed.items() if file.tag]):
            return {}
        indexed = sum(self._indexed(path) is not None for path in tagged)
        if max(len(tagged), len(self._rows())) - indexed <= _FEW:
            return {}
        rows = {}
        for manifest in self.manifests(tagged, []):
            file = self.listed[path := remote_paths.manifest(manifest.key)]
            rows[path] = _Row(file.size, file.tag, msgspec.Raw(manifest.encode()))
        return {remote_paths.INDEX: gzip.compress(msgspec.json.encode(rows), 6, mtime=0)}

    def _own_copy(self, path: str) -> Manifest | None:
        file = self.listed[path]
        ours = self._own(path) if file.tag else None
        return ours if ours and _is_tag_of(file, ours.encode()) else None

    def _indexed(self, path: str) -> Manifest | None:
        row, file = self._rows().get(path), self.listed[path]
        if row and (row.size, row.tag) == (file.size, file.tag):
            with suppress(CorruptArtifact):
                return download.parsed(path, bytes(row.manifest))
        return None

    def _rows(self) -> dict[str, _Row]:
        if self._index is None:
            self._index = {}
            with suppress(CorruptArtifact, zlib.error, ValueError, RecursionError):
                packed = self._remote.read(remote_paths.INDEX, MAX_INDEX_BYTES) or b""
                data = zlib.decompressobj(wbits=31).decompress(packed, MAX_UNPACKED_INDEX_BYTES)
                self._index = msgspec.json.decode(data, type=dict[str, _Row])
        return self._index


def _is_tag_of(file: Listed, data: bytes) -> bool:
    """Whether the tag is the digest that S3 and Google, or git, give these bytes."""
    digests = (
        hashlib.md5(data, usedforsecurity=False),
        hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False),
    )
    return file.tag in (digest.hexdigest() for digest in digests)
