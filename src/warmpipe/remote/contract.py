"""What every kind of remote offers. One contract suite holds each kind to it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from warmpipe.keys.manifest import Blobs, Manifest

Changes = Mapping[str, bytes | None]
"""New contents by path. `None` deletes."""


class Access(NamedTuple):
    """How a remote is opened."""

    timeout: float
    patience: float
    """The longest wait for a rate limit's end, in seconds."""
    push: bool = False
    """It is to be written, and need not exist yet."""
    public: bool = False


class Listed(NamedTuple):
    """A file in a listing."""

    size: int
    tag: str = ""
    """Changes when the contents do. Empty in a folder, where reading is cheap."""
    modified: float | None = None


class Upload(NamedTuple):
    manifest: Manifest
    blobs: Blobs
    """Empty if the remote has the entry, and lacks only signatures."""
    missing: list[str]
    """The roles of the blobs that the remote lacks, and that no earlier upload brings."""
    signatures: list[bytes]
    replaces: bool = False
    """The key has a damaged entry there."""


class Remote(Protocol):
    """Files in the store's layout. Absence is a value; failure is a `RemoteError`.

    A write may raise `Unsettled`: open the remote again, look, and repeat what is left to do.
    """

    name: str
    commit: str | None
    """The one state that all reads see, where the remote has such a thing."""
    records_use: bool

    def files(self, folder: str) -> dict[str, Listed]:
        """The files below the folder, by their paths from the root."""

    def read(self, path: str, limit: int) -> bytes | None:
        """The file's bytes, or `None` if it is absent. Raises `CorruptArtifact` past `limit`."""

    def add(self, uploads: Sequence[Upload]) -> None:
        """Adds entries, never a manifest before its blobs."""

    def change(self, changes: Changes) -> None:
        """Writes and deletes files, in any order."""

    def create(self, path: str, data: bytes) -> bool | None:
        """Writes a file unless it exists. `None`, and no write, where that can't be one step."""

    def note_use(self, ids: Collection[str]) -> None:
        """Records that a node wants these entries now, if the remote `records_use`."""


class Server(Remote, Protocol):
    """A remote that is no folder. A folder is pruned by the store's own rules."""

    def drop_blobs(self, paths: Collection[str], needed: Callable[[], Collection[str]]) -> None:
        """Deletes blobs, but for those that entries added meanwhile have `needed`."""
