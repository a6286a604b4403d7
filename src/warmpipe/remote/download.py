"""Reads an entry's files from a remote, as untrusted input."""

from collections.abc import Iterable, Iterator
from functools import partial

from warmpipe.errors import CorruptArtifact, WarmpipeError
from warmpipe.keys import package
from warmpipe.keys.explain import printable
from warmpipe.keys.manifest import MAX_MANIFEST_BYTES, BlobRef, Blobs, Manifest
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.backends.contract import Remote
from warmpipe.store import blobs as stored_blobs
from warmpipe.store.store import MAX_SIGNATURE_BYTES, MAX_SIGNATURES

_ADVICE = "Try again. If it stays so, delete the damaged file there and push the entry again."


def manifest_paths(remote: Remote, folder: str = remote_paths.ENTRIES) -> list[str]:
    return sorted(filter(remote_paths.is_manifest, remote.files(folder)))


def manifests(
    remote: Remote, paths: Iterable[str], problems: list[WarmpipeError]
) -> Iterator[Manifest]:
    """Reads the manifests that are there and whole. Damage goes to `problems`."""
    for found in threads.concurrently(partial(_manifest, remote), paths):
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
    """The entry's blobs, hashed, with a safe package. Those in `held` are not downloaded."""
    found = dict(held or {})
    wanted = {role: ref for role, ref in manifest.blobs.items() if role not in found}
    try:
        contents = threads.concurrently(partial(_blob, remote), wanted.values())
        found.update(zip(wanted, contents, strict=True))
        package.unpack(found["package"])
    except CorruptArtifact as error:
        raise _damaged(remote, manifest.id, error) from None
    return found


def _manifest(remote: Remote, path: str) -> Manifest | CorruptArtifact | None:
    try:
        if (data := remote.read(path, MAX_MANIFEST_BYTES)) is None:
            return None
        manifest = Manifest.decode(data)
        if remote_paths.manifest(manifest.key) != path:
            raise CorruptArtifact("the manifest is not where its key belongs")
    except CorruptArtifact as error:
        return _damaged(remote, path.rpartition("/")[2], f"{path}: {error}")
    return manifest


def _blob(remote: Remote, ref: BlobRef) -> bytes:
    path = remote_paths.blob(ref)
    try:
        if (data := remote.read(path, ref.size)) is None:
            raise CorruptArtifact("it is missing")
        return stored_blobs.check(ref, data)
    except CorruptArtifact as error:
        raise CorruptArtifact(f"{path}: {error}") from None


def _damaged(remote: Remote, entry_id: str, cause: object) -> CorruptArtifact:
    reason = printable(str(cause)[:400])
    return CorruptArtifact(
        f"entry {entry_id[:8]} from {remote.name} is damaged: {reason}. {_ADVICE}"
    )
