"""Reads an entry's files from a remote, as untrusted input."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from warmpipe.errors import CorruptArtifact
from warmpipe.keys import package
from warmpipe.keys.encoding import sha256
from warmpipe.keys.explain import printable
from warmpipe.keys.manifest import MAX_MANIFEST_BYTES, BlobRef, Blobs, Manifest, NewerEntry
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.contract import Reader
from warmpipe.remote.reading.double_check import twice_if_damaged
from warmpipe.store.contents import blobs as stored_blobs
from warmpipe.store.store import MAX_SIGNATURE_BYTES, MAX_SIGNATURES


def joined(chunks: Iterable[bytes], limit: int) -> bytes:
    """Joins a download's chunks. Raises `CorruptArtifact` as soon as they exceed `limit` bytes."""
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > limit:
            raise CorruptArtifact(f"it has more than {limit} bytes")
    return bytes(data)


def parsed(path: str, data: bytes) -> Manifest:
    manifest = Manifest.decode(data)
    if remote_paths.manifest(manifest.key) != path:
        raise CorruptArtifact("the manifest is not where its key belongs")
    return manifest


def manifest_paths(remote: Reader, folder: str = remote_paths.ENTRIES) -> list[str]:
    return sorted(filter(remote_paths.is_manifest, remote.files(folder)))


def manifests(remote: Reader, paths: Sequence[str]) -> dict[str, Manifest | CorruptArtifact]:
    """Downloads manifests, and returns them by path. Missing ones are left out."""
    found = threads.concurrently(partial(manifest_at, remote), paths)
    return {path: each for path, each in zip(paths, found, strict=True) if each}


def signature_paths(listed: Iterable[str]) -> dict[str, list[str]]:
    """Sorts a listing's signatures by their entries' folders."""
    folders: dict[str, list[str]] = {}
    for path in filter(remote_paths.is_signature, listed):
        folders.setdefault(path.rpartition("/")[0], []).append(path)
    return folders


def signatures(remote: Reader, paths: Iterable[str] | None) -> list[bytes]:
    """Reads signatures, and does not verify them."""
    wanted = sorted(filter(remote_paths.is_signature, paths or ()))[:MAX_SIGNATURES]
    return [named_by_digest(remote, path, MAX_SIGNATURE_BYTES) for path in wanted]


def named_by_digest(remote: Reader, path: str, limit: int) -> bytes:
    """The contents of a file whose name starts with their digest, or nothing if it is damaged."""

    def read() -> bytes:
        data = remote.read(path, limit) or b""
        if not path.rpartition("/")[2].startswith(sha256(data)):
            raise CorruptArtifact("it does not match its name")
        return data

    try:
        return twice_if_damaged(read)
    except CorruptArtifact:
        return b""


def blobs(
    remote: Reader,
    manifest: Manifest,
    held: Blobs,
    get: Callable[[BlobRef], bytes] | None = None,
) -> dict[str, bytes]:
    """Downloads the blobs that are not in `held`. Checks their digests and the package's paths.

    `get` stands in for `blob`, where several entries are to share one download.
    """
    found = dict(held)
    wanted = {role: ref for role, ref in manifest.blobs.items() if role not in found}
    try:
        contents = threads.concurrently(get or partial(blob, remote), wanted.values())
        found.update(zip(wanted, contents, strict=True))
        package.unpack(found["package"])
    except CorruptArtifact as error:
        raise _damaged(remote, manifest.id, error) from None
    return found


def manifest_at(remote: Reader, path: str) -> Manifest | CorruptArtifact | None:
    def read() -> Manifest | None:
        data = remote.read(path, MAX_MANIFEST_BYTES)
        return None if data is None else parsed(path, data)

    try:
        return twice_if_damaged(read)
    except NewerEntry as error:
        return error
    except CorruptArtifact as error:
        return _damaged(remote, path.rpartition("/")[2], f"{path}: {error}")


def blob(remote: Reader, ref: BlobRef) -> bytes:
    path = remote_paths.blob(ref)

    def read() -> bytes:
        # A prune of a folder, or by an earlier release, may have renamed it.
        for name in (path, f"{path}{stored_blobs.DOOMED}"):
            if (data := remote.read(name, ref.size)) is not None:
                return stored_blobs.check(ref, data)
        raise CorruptArtifact("it is missing")

    try:
        return twice_if_damaged(read)
    except CorruptArtifact as error:
        raise CorruptArtifact(f"{path}: {error}") from None


def _damaged(remote: Reader, entry_id: str, cause: object) -> CorruptArtifact:
    reason = printable(str(cause)[:400])
    error = CorruptArtifact(
        f"entry {entry_id[:8]} from {remote.name} is damaged: {reason}. Try again. If it stays "
        f"so, run `cachectl verify --remote {remote.name} --repair` where it was built."
    )
    error.__cause__ = CorruptArtifact(reason)
    return error
