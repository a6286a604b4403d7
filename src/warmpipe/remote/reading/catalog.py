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
    """The manifests of a remote as it was listed.

    The index is not signed, and not all tags are digests. Unless it `believes_index`, a catalog
    takes only the rows that their tags prove.
    """

    def __init__(
        self, remote: Reader, own: Own = lambda path: None, *, believes_index: bool = True
    ) -> None:
        self._remote, self._own, self._believes_index = remote, own, believes_index
        files = remote.files(remote_paths.ENTRIES)
        self.listed = {
            path: files[path] for path in sorted(filter(remote_paths.is_manifest, files))
        }
        self._known: dict[str, Manifest | CorruptArtifact] = {}
        self._index: dict[str, _Row] | None = None

    def read(self, paths: Iterable[str]) -> dict[str, Manifest | CorruptArtifact]:
        """The manifests by path. Those that are not there are left out."""
        wanted = [path for path in paths if path in self.listed]

        def unknown() -> list[str]:
            return [path for path in wanted if path not in self._known]

        self._learn(unknown(), self._own_copy)
        if sum(bool(self.listed[path].tag) for path in unknown()) > _FEW:
            self._learn(unknown(), self.indexed if self._believes_index else self._proven_row)
        self._known |= download.manifests(self._remote, unknown())
        return {path: self._known[path] for path in wanted if path in self._known}

    def manifests(
        self, paths: Iterable[str] | None, problems: list[WarmpipeError]
    ) -> list[Manifest]:
        """The manifests at `paths`, or all for `None`. Damaged ones are added to `problems`."""
        found = self.read(self.listed if paths is None else paths).values()
        problems += [each for each in found if not isinstance(each, Manifest)]
        return [each for each in found if isinstance(each, Manifest)]

    def indexed(self, path: str) -> Manifest | None:
        """What the index says is at a path, if it speaks of the file that is listed."""
        file = self.listed[path]
        row = self._rows().get(path) if file.tag else None
        if row and (row.size, row.tag) == (file.size, file.tag):
            with suppress(CorruptArtifact):
                return download.parsed(path, bytes(row.manifest))
        return None

    def new_index(self) -> dict[str, bytes]:
        """The index by its path, if the remote's is far behind."""
        tagged = [path for path, file in self.listed.items() if file.tag]
        if not tagged:
            return {}
        indexed = sum(self.indexed(path) is not None for path in tagged)
        if max(len(tagged), len(self._rows())) - indexed <= _FEW:
            return {}
        rows = {}
        for path, manifest in self.read(tagged).items():
            if isinstance(manifest, Manifest):
                file = self.listed[path]
                rows[path] = _Row(file.size, file.tag, msgspec.Raw(manifest.encode()))
        return {remote_paths.INDEX: gzip.compress(msgspec.json.encode(rows), 6, mtime=0)}

    def _learn(self, paths: list[str], source: Own) -> None:
        for path in paths:
            if manifest := source(path):
                self._known[path] = manifest

    def _own_copy(self, path: str) -> Manifest | None:
        file = self.listed[path]
        return _if_proven(self._own(path), file) if file.tag else None

    def _proven_row(self, path: str) -> Manifest | None:
        return _if_proven(self.indexed(path), self.listed[path])

    def _rows(self) -> dict[str, _Row]:
        if self._index is None:
            self._index = {}
            with suppress(CorruptArtifact, zlib.error, ValueError, RecursionError):
                packed = self._remote.read(remote_paths.INDEX, MAX_INDEX_BYTES) or b""
                data = zlib.decompressobj(wbits=31).decompress(packed, MAX_UNPACKED_INDEX_BYTES)
                self._index = msgspec.json.decode(data, type=dict[str, _Row])
        return self._index


def _if_proven(manifest: Manifest | None, file: Listed) -> Manifest | None:
    """The manifest, if the file's tag is the digest that S3 and Google, or git, give its bytes."""
    if manifest is None:
        return None
    data = manifest.encode()
    digests = (
        hashlib.md5(data, usedforsecurity=False),
        hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False),
    )
    return manifest if file.tag in (digest.hexdigest() for digest in digests) else None
