"""Shortlists: for one model or class, its newest entries with their signatures, in one file.

They are only hints. A node checks a row as it would check the entry's own files.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.encoding import sha256
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import remote_paths
from warmpipe.remote.contract import Reader
from warmpipe.store.store import MAX_SIGNATURES

MAX_BYTES = 1 << 20

_MAX_INTERFACE_BYTES = 32 << 10


class Row(NamedTuple):
    """An entry as a shortlist gives it. Nothing here has been checked but the manifest."""

    manifest: Manifest
    signatures: list[bytes]
    interface: bytes
    """The blob, or nothing if it is large."""


class _Stored(msgspec.Struct):
    manifest: msgspec.Raw
    signatures: list[bytes]
    interface: bytes


def of_model(name: str) -> str:
    return _path(f"model {name}")


def of_class(name: str) -> str:
    return _path(f"class {name}")


def naming(manifest: Manifest) -> tuple[str, str]:
    """The paths of the shortlists that an entry belongs in."""
    return of_model(manifest.model), of_class(manifest.key.module.class_name)


def read(remote: Reader, path: str) -> list[Row]:
    """The rows, newest first. A damaged file or row offers nothing."""
    stored, rows = [], []
    with suppress(CorruptArtifact, ValueError, RecursionError):
        stored = msgspec.json.decode(remote.read(path, MAX_BYTES) or b"", type=list[_Stored])
    for each in stored:
        with suppress(CorruptArtifact):
            manifest = Manifest.decode(bytes(each.manifest))
            rows.append(Row(manifest, each.signatures[:MAX_SIGNATURES], each.interface))
    return rows


def encode(rows: Iterable[Row]) -> bytes:
    """The file that holds as many of the newest rows as fit."""
    encoded, size = [], 1
    oldest_first = sorted(rows, key=lambda row: (row.manifest.created, row.manifest.id))
    for manifest, signatures, interface in reversed(oldest_first):
        small = interface if len(interface) <= _MAX_INTERFACE_BYTES else b""
        data = msgspec.json.encode(_Stored(msgspec.Raw(manifest.encode()), signatures, small))
        size += len(data) + 1
        if size > MAX_BYTES:
            break
        encoded.append(data)
    return b"[%s]" % b",".join(encoded)


def _path(subject: str) -> str:
    return f"{remote_paths.SHORTLISTS}/{sha256(subject.encode(errors='surrogatepass'))}.json"
