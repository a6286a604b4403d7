"""Every error that warmpipe raises on purpose."""

from collections.abc import Iterable
from typing import NamedTuple


class Difference(NamedTuple):
    """One field in which a cached graph is not what was asked for."""

    field: str
    cached: object
    requested: object


class WarmpipeError(Exception):
    """The base of all warmpipe errors."""


class UsageError(WarmpipeError, ValueError):
    """An argument, a setting or a plan is wrong."""


class CacheMiss(WarmpipeError):
    """No graph serves this call."""


class ArtifactMismatch(CacheMiss):
    """A graph exists, but for another module, call or machine."""

    def __init__(self, message: str, differences: Iterable[Difference] = ()) -> None:
        super().__init__(message)
        self.differences = list(differences)
        self.causes = self.differences
        """The differences as the message has them. A LoRA, for example, is then a single one."""


class CorruptArtifact(WarmpipeError):
    """An entry's files are missing, damaged or malformed."""


class StoreError(WarmpipeError):
    """The cache or the temporary folder can't be used. No entry is at fault."""


class CompileError(WarmpipeError):
    """A graph can't be built."""


class UntrustedArtifact(WarmpipeError):
    """A remote entry has no signature from a trusted key."""


class RemoteError(WarmpipeError):
    """A remote failed, refused or did not answer."""
