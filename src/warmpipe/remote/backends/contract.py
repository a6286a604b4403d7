"""What every kind of remote offers. One contract suite holds each kind to it."""

import random
from collections.abc import Sequence
from time import sleep
from typing import NamedTuple, Protocol

from warmpipe.errors import RemoteError
from warmpipe.keys.manifest import Blobs, Manifest

_PAUSES_SECONDS = (0.2, 0.6, 1.8)


class RemoteTimeout(RemoteError):
    """The remote did not answer in time."""

    def __init__(self, name: str, seconds: float) -> None:
        super().__init__(
            f"{name} did not answer within {seconds:.3g} s. "
            "If it is only slow, raise WARMPIPE_REMOTE_TIMEOUT."
        )


class Unsettled(RemoteError):
    """A failure that may pass. A write may have landed all the same: look before repeating it."""

    def __init__(self, message: str, asked_wait: float = 0) -> None:
        super().__init__(message)
        self.asked_wait = asked_wait

    def pause(self, failures: int) -> None:
        """Waits before another try, or gives up. Jitter parts nodes that failed together."""
        if failures > len(_PAUSES_SECONDS):
            raise RemoteError(f"{self} Try again later.") from None
        sleep(self.asked_wait + _PAUSES_SECONDS[failures - 1] * random.uniform(1, 1.5))


class Upload(NamedTuple):
    manifest: Manifest
    blobs: Blobs
    """Empty if the remote has the entry, and lacks only signatures."""
    missing: list[str]
    """The roles of the blobs that the remote lacks, and that no earlier upload brings."""
    signatures: list[bytes]


class Remote(Protocol):
    """Files in the store's layout. Absence is a value; failure is a `RemoteError`."""

    name: str
    commit: str | None
    """The one state that all reads see, where the remote has such a thing."""

    def files(self, folder: str) -> dict[str, int]:
        """The size of each file below the folder, by its path from the root."""

    def read(self, path: str, limit: int) -> bytes | None:
        """The file's bytes, or `None` if it is absent. Raises `CorruptArtifact` past `limit`."""

    def add(self, uploads: Sequence[Upload]) -> None:
        """Adds entries, never a manifest before its blobs. Raises `Unsettled` to be asked again."""
