"""Shortlists: for one model or class, its newest entries with their signatures, in one file.

They are only hints. A node checks a row as it would check the entry's own files.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.records import sha256
from warmpipe.remote import remote_paths
from warmpipe.remote.contract import Reader
from warmpipe.store.store import MAX_SIGNATURES

MAX_BYTES = 1 << 20

_MAX_INTERFACE_BYTES = 32 << 10


class Offer(NamedTuple):
    """An entry as a shortlist gives it. Nothing here has been checked but the manifest."""

    manifest: Manifest
    signatures: list[bytes]
    interface: bytes
    """The blob, or nothing if it is large."""


class _Row(msgspec.Struct):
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


def read(remote: Reader, path: str) -> list[Offer]:
    """The offers, newest first. A damaged file or row offers nothing."""
    rows, offers = [], []
    with suppress(CorruptArtifact, ValueError, RecursionError):
        rows = msgspec.json.decode(remote.read(path, MAX_BYTES) or b"", type=list[_Row])
    for row in rows:
        with suppress(CorruptArtifact):
            manifest = Manifest.decode(bytes(row.manifest))
            offers.append(Offer(manifest, row.signatures[:MAX_SIGNATURES], row.interface))
    return offers


def encode(offers: Iterable[Offer]) -> bytes:
    """The file that holds as many of the newest offers as fit."""
    rows, size = [], 1
    newest_first = sorted(offers, key=lambda o: (o.manifest.created, o.manifest.id), reverse=True)
    for manifest, signatures, interface in newest_first:
        small = interface if len(interface) <= _MAX_INTERFACE_BYTES else b""
        row = msgspec.json.encode(_Row(msgspec.Raw(manifest.encode()), signatures, small))
        if (size := size + len(row) + 1) > MAX_BYTES:
            break
        rows.append(row)
    return b"[%s]" % b",".join(rows)


def _path(subject: str) -> str:
    return f"{remote_paths.SHORTLISTS}/{sha256(subject.encode(errors='surrogatepass'))}.json"
