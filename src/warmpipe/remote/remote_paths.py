"""The store's tree as paths from a remote's root, so that any cache folder is a remote."""

import re
from pathlib import Path

from warmpipe.keys.encoding import sha256
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import BlobRef, Claims, Manifest
from warmpipe.remote.contract import Upload
from warmpipe.store.contents.blobs import DOOMED
from warmpipe.store.tree import DIGEST, KEY_DEPTH, KEY_FILE, KEY_FOLDER, SHARD, Tree

_STORE = Tree(Path())

ENTRIES = str(_STORE.entries)
BLOBS = str(_STORE.blobs)
SIGNATURES = str(_STORE.signatures)
PINS = str(_STORE.pins)
USED = str(_STORE.used)
LOCKS = str(_STORE.locks)
SHORTLISTS = str(_STORE.top / "shortlists")
INDEX = str(_STORE.top / "index.gz")

is_manifest = re.compile(
    f"{ENTRIES}/({KEY_FOLDER.pattern}/){{{KEY_DEPTH}}}{KEY_FILE.pattern}"
).fullmatch
is_blob = re.compile(f"{BLOBS}/{SHARD.pattern}/{DIGEST.pattern}({re.escape(DOOMED)})?").fullmatch
is_signature = re.compile(
    f"{SIGNATURES}/{SHARD.pattern}/{DIGEST.pattern}/{DIGEST.pattern}"
).fullmatch


def manifest(key: Key) -> str:
    return str(_STORE.manifest(key))


def blob(ref: BlobRef) -> str:
    return str(_STORE.blob(ref.digest))


def signatures(signed: Manifest | Claims) -> str:
    return str(_STORE.signatures_of(signed))


def signature(signed: Manifest, data: bytes) -> str:
    return f"{signatures(signed)}/{sha256(data)}"


def pin(entry_id: str) -> str:
    return f"{PINS}/{entry_id}"


def files_before_manifest(upload: Upload) -> dict[str, bytes]:
    """The blobs and signatures that an upload brings, by path."""
    files = {blob(upload.manifest.blobs[role]): upload.blobs[role] for role in upload.missing}
    return files | {signature(upload.manifest, data): data for data in upload.signatures}
