"""The interface that every kind of remote implements. One test suite checks them all."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from warmpipe.keys.manifest import Blobs, Manifest
from warmpipe.remote.kinds import Kind

Changes = Mapping[str, bytes | None]
"""New contents by path. `None` deletes."""


class Access(NamedTuple):
    """How a remote is opened."""

    timeout: float
    patience: float
    """The seconds that one command may spend, in all, waiting for rate limits to end."""
    push: bool = False
    """Whether the remote will be written to. If so, it need not exist yet."""
    public: bool = False
    only_reads: bool = False
    """Whether no entry will be written. Opening then costs no request, and names no commit."""


class Listed(NamedTuple):
    """A file in a listing."""

    size: int
    tag: str = ""
    """A value that changes with the contents. It is empty in a folder, where reading is cheap."""
    modified: float | None = None


class Upload(NamedTuple):
    """What a push sends for one entry."""

    manifest: Manifest
    blobs: Blobs
    """Empty if the remote has the entry, and lacks only signatures."""
    missing: list[str]
    """The roles of the blobs that the remote lacks, and that no earlier upload brings."""
    signatures: list[bytes]
    replaces: bool = False
    """Whether it replaces an entry of the same key that is damaged, or that nodes refuse."""


class Reader(Protocol):
    """Files in the store's tree. A missing file is no error. A failure raises `RemoteError`."""

    name: str

    def files(self, folder: str) -> dict[str, Listed]:
        """The files below the folder, by their paths from the root."""

    def read(self, path: str, limit: int) -> bytes | None:
        """The file's bytes, or `None` if it is absent. Raises `CorruptArtifact` past `limit`."""


class Remote(Reader, Protocol):
    """If a write raises `Unsettled`, open the remote again, look, and repeat what is left to do."""

    commit: str | None
    """The commit that all reads see, or `None` if the remote has no commits."""
    kind: Kind
    takes_records: bool
    """Whether nodes send it the records of their calls."""

    def claimed(self, work: str, *, among: str = "claims") -> AbstractContextManager["Remote"]:
        """Gives the remote for work that must not overlap work of another name.

        If such work gets in all the same, a write or the end raises `Unsettled`. Work on the
        shortlists is `among="hints"`, and excludes only other such work.
        """

    def add(self, uploads: Sequence[Upload]) -> None:
        """Adds entries, never a manifest before its blobs."""

    def change(self, changes: Changes) -> None:
        """Writes and deletes files, in any order."""

    def create(self, path: str, data: bytes) -> bool | None:
        """Writes a file unless it exists. Returns `None` if the remote can't do this atomically."""

    def note_use(self, ids: Collection[str]) -> None:
        """Notes that a node wants these entries or graphs now, if its kind `notes_use`."""
