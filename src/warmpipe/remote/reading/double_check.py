"""Reads a remote with the care that a deletion needs. One reply alone proves nothing."""

from collections.abc import Callable
from contextlib import suppress

from warmpipe.errors import CorruptArtifact
from warmpipe.remote.contract import Listed, Reader
from warmpipe.remote.retries import Unsettled
from warmpipe.system.daemons import Result


def twice_if_damaged(read: Callable[[], Result]) -> Result:
    """Reads again after `CorruptArtifact`, since the reply may be at fault, and not the file."""
    with suppress(CorruptArtifact):
        return read()
    return read()


def listed_twice(remote: Reader, folder: str) -> dict[str, Listed]:
    """The files that either of two listings has, since one may have been cut short."""
    return remote.files(folder) | remote.files(folder)


class Careful:
    """Lists each folder twice, and holds each download to the size that was listed for it."""

    def __init__(self, remote: Reader) -> None:
        self.name, self._remote = remote.name, remote
        self._listed: dict[str, Listed] = {}

    def files(self, folder: str) -> dict[str, Listed]:
        self._listed |= (found := listed_twice(self._remote, folder))
        return found

    def read(self, path: str, limit: int) -> bytes | None:
        """Raises `Unsettled` if the reply and the listing disagree, so that either may be wrong."""
        if (file := self._listed.get(path)) is None:
            return self._remote.read(path, limit)
        if file.size > limit:
            raise CorruptArtifact(f"it has more than {limit} bytes")
        for _ in range(2):
            with suppress(CorruptArtifact):
                if (data := self._remote.read(path, limit)) is not None and len(data) == file.size:
                    return data
        raise Unsettled(f"{self.name} lists {path} with {file.size} bytes, and sent other ones.")
