"""Reads an entry's files from a remote, as untrusted input."""

from collections.abc import Iterable, Iterator
from functools import partial

from warmpipe.errors import CorruptArtifact, WarmpipeError
from warmpipe.keys import package
from warmpipe.keys.explain import printable
from warmpipe.keys.manifest import MAX_MANIFEST_BYTES, BlobRef, Blobs, Manifest, NewerEntry
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.contract import Remote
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


def manifest_paths(remote: Remote, folder: str = remote_paths.ENTRIES) -> list[str]:
    return sorted(filter(remote_paths.is_manifest, remote.files(folder)))


def manifests(
    remote: Remote, paths: Iterable[str], problems: list[WarmpipeError]
) -> Iterator[Manifest]:
    """Downloads manifests. Missing ones are skipped, and damaged ones are added to `problems`."""
    for found in threads.concurrently(partial(manifest_at, remote), paths):
        if isinstance(found, Manifest):
            yield found
        elif found:
            problems.append(found)


def signatures(remote: Remote, paths: Iterable[str]) -> list[bytes]:
    """Reads signatures, and does not verify them."""
    found = []
    for path in sorted(filter(remote_paths.is_signature, paths))[:MAX_SIGNATURES]:
        try:
            found.append(remote.read(path, MAX_SIGNATURE_BYTES) or b"")
        except CorruptArtifact:
            found.append(b"")
    return found


def blobs(remote: Remote, manifest: Manifest, held: Blobs | None = None) -> dict[str, bytes]:
    """Downloads the blobs that are not in `held`. Checks their digests and the package's paths."""
    found = dict(held or {})
    wanted = {role: ref for role, ref in manifest.blobs.items() if role not in found}
    try:
        contents = threads.concurrently(partial(blob, remote), wanted.values())
        found.update(zip(wanted, contents, strict=True))
        package.unpack(found["package"])
    except CorruptArtifact as error:
        raise _damaged(remote, manifest.id, error) from None
    return found


def manifest_at(remote: Remote, path: str) -> Manifest | CorruptArtifact | None:
    try:
        if (data := remote.read(path, MAX_MANIFEST_BYTES)) is None:
            return None
        return parsed(path, data)
    except NewerEntry as error:
        return error
    except CorruptArtifact as error:
        return _damaged(remote, path.rpartition("/")[2], f"{path}: {error}")


def blob(remote: Remote, ref: BlobRef) -> bytes:
    path = remote_paths.blob(ref)
    try:
        # A prune may rename it there and back meanwhile.
        for name in (path, f"{path}{stored_blobs.DOOMED}", path):
            if (data := remote.read(name, ref.size)) is not None:
                return stored_blobs.check(ref, data)
        raise CorruptArtifact("it is missing")
    except CorruptArtifact as error:
        raise CorruptArtifact(f"{path}: {error}") from None


def _damaged(remote: Remote, entry_id: str, cause: object) -> CorruptArtifact:
    reason = printable(str(cause)[:400])
    error = CorruptArtifact(
        f"entry {entry_id[:8]} from {remote.name} is damaged: {reason}. Try again. If it stays "
        f"so, run `cachectl verify --remote {remote.name} --repair` where it was built."
    )
    error.__cause__ = CorruptArtifact(reason)
    return error
