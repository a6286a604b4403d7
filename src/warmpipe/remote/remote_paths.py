"""The store's layout as paths from a remote's root, so that any cache folder is a remote."""

import re
from pathlib import Path

from warmpipe.keys.key import Key
from warmpipe.keys.manifest import BlobRef, Manifest
from warmpipe.keys.records import sha256
from warmpipe.store.layout import DIGEST, KEY_DEPTH, KEY_FILE, KEY_FOLDER, SHARD, Layout

_STORE = Layout(Path())

ENTRIES = str(_STORE.entries)
BLOBS = str(_STORE.blobs)
SIGNATURES = str(_STORE.signatures)

is_manifest = re.compile(
    f"{ENTRIES}/({KEY_FOLDER.pattern}/){{{KEY_DEPTH}}}{KEY_FILE.pattern}"
).fullmatch
is_signature = re.compile(
    f"{SIGNATURES}/{SHARD.pattern}/{DIGEST.pattern}/{DIGEST.pattern}"
).fullmatch


def manifest(key: Key) -> str:
    return str(_STORE.manifest(key))


def blob(ref: BlobRef) -> str:
    return str(_STORE.blob(ref.digest))


def signatures(signed: Manifest) -> str:
    return str(_STORE.signatures_of(signed))


def signature(signed: Manifest, data: bytes) -> str:
    return f"{signatures(signed)}/{sha256(data)}"
