"""Finds the entries of a remote that serve a request, reading few manifests.

A file is named by the digest of its key, so it must be read to learn what it holds. But a slot is
mostly one graph under many revisions, and from one of them the name of any other can be computed.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from warmpipe.errors import CacheMiss, CorruptArtifact, UntrustedArtifact, WarmpipeError
from warmpipe.keys import matching
from warmpipe.keys.key import Request
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.contract import Remote
from warmpipe.remote.reading import download, uses
from warmpipe.remote.trust.signing import Trust

MAX_MANIFESTS_PER_FOLDER = 64
MAX_REFUSALS = 16


class Query(NamedTuple):
    request: Request
    folders: list[str]
    """The slots to look in, best first."""
    share_revisions: bool
    notes_use: bool


def find(
    remote: Remote,
    query: Query,
    trust: Trust,
    problems: list[WarmpipeError],
    on_download: Callable[[int], None],
) -> tuple[Manifest, dict[str, bytes], list[bytes]] | None:
    """Downloads the best trusted, undamaged entry. Reasons to refuse others go to `problems`."""
    for manifest in islice(_candidates(remote, query, problems), MAX_REFUSALS):
        try:
            signatures = download.signatures(
                remote, remote.files(remote_paths.signatures(manifest))
            )
            kept = trust.admit(manifest, signatures, remote.name)
            on_download(manifest.size_bytes)
            with uses.noting(remote, [manifest.id] if query.notes_use else []):
                return manifest, download.blobs(remote, manifest), kept
        except (CorruptArtifact, UntrustedArtifact) as error:
            problems.append(error)
    return None


def _candidates(remote: Remote, query: Query, problems: list[WarmpipeError]) -> Iterator[Manifest]:
    """The manifests that fit, best first: the same revision, then the better slot."""
    request, slots, share_revisions, _ = query
    revision = request.key.model.revision
    seen: set[str] = set()

    def fitting(paths: Iterable[str]) -> list[Manifest]:
        unseen = [path for path in dict.fromkeys(paths) if path not in seen]
        seen.update(unseen)
        found = download.manifests(remote, unseen, problems)
        return [manifest for manifest in found if not matching.differences(manifest.key, request)]

    guesses = (key for key in (request.key.tuned(), request.key) if key.folder in slots)
    yield from fitting(map(remote_paths.manifest, guesses))

    folders = [f"{remote_paths.ENTRIES}/{folder}" for folder in slots]
    listings = list(threads.concurrently(partial(download.manifest_paths, remote), folders))
    listed = {path for paths in listings for path in paths}
    step = threads.REQUESTS_AT_ONCE
    for first in range(0, MAX_MANIFESTS_PER_FOLDER, step):
        found = fitting(path for paths in listings for path in paths[first : first + step])
        twins = (remote_paths.manifest(manifest.key.with_revision(revision)) for manifest in found)
        found += fitting(path for path in twins if path in listed)
        found.sort(key=lambda m: (m.key.model.revision != revision, slots.index(m.key.folder)))
        yield from (
            each for each in found if share_revisions or each.key.model.revision == revision
        )
    if unread := len(listed - seen):
        problems.append(
            CacheMiss(
                f"{remote.name} has {unread} more entries for this call than a miss reads. "
                "`cachectl pull --this-machine` looks at them all."
            )
        )
