"""Parses the addresses of remotes, and the settings that go with them."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from warmpipe.errors import UsageError
from warmpipe.keys.explain import quoted
from warmpipe.remote import kinds
from warmpipe.system import settings
from warmpipe.system.settings import PathLike

DEFAULT_TIMEOUT_SECONDS = 30
_LONGEST_SECONDS = 86_400  # Sockets and locks overflow on very long ones.

Paths = Sequence[PathLike] | PathLike | None

_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REPO = re.compile(rf"({_NAME}/{_NAME})/?(?:@([^\s\x00-\x1f]+))?", re.ASCII)
_HUB_BUCKET = re.compile(rf"hf://buckets/({_NAME}/{_NAME})(/.*)?", re.ASCII)
_CLOUD = re.compile(r"(s3|gs|az)://(\w[\w.-]{0,254})(/.*)?", re.ASCII)
_LONGEST_PREFIX = 700  # A key has at most 1,024 bytes, and ours take up to 150.
_FORMS = (
    "Write hf://owner/repo[@revision], hf://buckets/owner/name[/prefix], s3://bucket[/prefix], "
    "gs://bucket[/prefix], az://container[/prefix] or a folder's path."
)


@dataclass(frozen=True)
class HubAddress:
    repo_id: str
    revision: str | None

    @property
    def kind(self) -> kinds.Kind:
        return kinds.HUB_REPO

    def __str__(self) -> str:
        return f"hf://{self.repo_id}" + (f"@{self.revision}" if self.revision else "")


@dataclass(frozen=True)
class BucketAddress:
    """A bucket on the Hub."""

    bucket_id: str
    prefix: str

    @property
    def kind(self) -> kinds.Kind:
        return kinds.HUB_BUCKET

    def __str__(self) -> str:
        return f"hf://buckets/{self.bucket_id}/{self.prefix}".rstrip("/")


@dataclass(frozen=True)
class CloudAddress:
    scheme: str
    bucket: str
    prefix: str

    @property
    def kind(self) -> kinds.Kind:
        return kinds.CLOUDS[self.scheme]

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.prefix}".rstrip("/")


@dataclass(frozen=True)
class FolderAddress:
    root: Path

    @property
    def kind(self) -> kinds.Kind:
        return kinds.FOLDER

    def __str__(self) -> str:
        return str(self.root)


Address = HubAddress | BucketAddress | CloudAddress | FolderAddress


def parse_address(remote: PathLike) -> Address:
    """Reads a remote's address. A `Path` is always a folder."""
    text = os.fspath(remote)
    if not text.strip() or "\0" in text:
        raise UsageError(f"{quoted(text)} is not a remote. {_FORMS}")
    if isinstance(remote, str):
        if bucket := _HUB_BUCKET.fullmatch(text):
            return BucketAddress(bucket[1], _prefix(bucket[2]))
        if text.startswith("hf://buckets/"):
            raise UsageError(f"{quoted(text)} does not name a bucket on the Hub. {_FORMS}")
        if text.startswith(tuple(f"{scheme}://" for scheme in kinds.CLOUDS)):
            return _cloud_address(text)
        if match := _REPO.fullmatch(text.removeprefix("hf://")):
            if text.startswith("hf://"):
                return HubAddress(match[1], match[2])
            raise UsageError(
                f"{quoted(text)} is ambiguous. Write hf://{text} for a repo on the Hub, or "
                f"./{text} for a folder."
            )
        if text.startswith("hf://"):
            raise UsageError(f"{quoted(text)} does not name a Hub repo. {_FORMS}")
        if scheme := re.match(r"[A-Za-z][\w+.-]*://", text):
            # Only the scheme is shown: the rest of a URL may hold a token.
            raise UsageError(f"a remote can't start with {scheme[0]}. {_FORMS}")
    return FolderAddress(settings.path(text, "the remote").absolute())


def _cloud_address(text: str) -> CloudAddress:
    scheme = text[:2]
    if not (match := _CLOUD.fullmatch(text)):
        # The address is not shown: it may hold a secret.
        raise UsageError(
            f"{scheme}:// is not followed by a bucket's name. Write {scheme}://bucket/prefix, and "
            "give credentials and an endpoint in the provider's variables."
        )
    address = CloudAddress(scheme, match[2], _prefix(match[3]))
    client = address.kind.client
    if not all(map(_is_installed, client.modules)):
        raise UsageError(
            f"{address} needs a client. Install warmpipe with its extra: warmpipe[{client.extra}]."
        )
    return address


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent is missing.
        return False


def _prefix(text: str | None) -> str:
    parts = [part for part in (text or "").split("/") if part]
    prefix = "/".join(parts)
    is_plain = prefix.isprintable() and not {".", ".."} & {*parts} and not {*"?#"} & {*prefix}
    if not is_plain or len(prefix.encode()) > _LONGEST_PREFIX:
        raise UsageError(
            "the remote's prefix is not a plain path. Leave out '?', '#', '.', '..' and control "
            f"characters, and keep it to {_LONGEST_PREFIX} bytes."
        )
    return prefix


def paths_or_setting(given: Paths, setting: str) -> Sequence[PathLike]:
    """Returns the given path or paths as a list. For `None`, it reads `WARMPIPE_<setting>`."""
    if given is None:
        return settings.items(setting)
    paths = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(
                f"{setting.lower()} takes strings or paths, not {type(path).__name__}."
            )
    return paths


def timeout_seconds() -> float:
    seconds = settings.seconds("REMOTE_TIMEOUT", DEFAULT_TIMEOUT_SECONDS)
    if not seconds:
        raise UsageError("WARMPIPE_REMOTE_TIMEOUT is 0. Set it to a positive number of seconds.")
    return min(seconds, _LONGEST_SECONDS)
