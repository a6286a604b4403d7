"""Finds the entries of a remote that serve a request, reading few manifests.

A file is named by the digest of its key, so it must be read to learn what it holds. But a slot is
mostly one graph under many revisions, and from one of them the name of any other can be computed.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from warmpipe.errors import CacheMiss, CorruptArtifact, UntrustedArtifact, WarmpipeError
from warmpipe.keys import matching, retired
from warmpipe.keys.key import Request
from warmpipe.keys.manifest import BlobRef, Manifest
from warmpipe.keys.records import sha256
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.contract import Remote
from warmpipe.remote.reading import download, shortlists
from warmpipe.remote.trust.signing import Trust

MAX_MANIFESTS_PER_FOLDER = 64
MAX_REFUSALS = 16

Download = tuple[Manifest, dict[str, bytes], list[bytes]]
"""An entry with its blobs and its valid signatures."""
OnDownload = Callable[[int], None]
"""Takes the size of a download that is about to start."""


class Query(NamedTuple):
    request: Request
    folders: list[str]
    """The slots to look in, best first."""
    share_revisions: bool
    structure: bytes
    """The module's description, which is one of the entry's blobs."""


def find_shortlisted(
    remote: Remote, query: Query, trust: Trust, on_download: OnDownload
) -> Download | None:
    """Downloads the best entry on the class's shortlist. `find` says what is wrong with others."""
    if not remote.has_hints:
        return None
    key = query.request.key
    offers = shortlists.read(remote, shortlists.of_class(key.module.class_name))
    by_id = {o.manifest.id: o for o in offers if o.manifest.key.folder in query.folders}
    fitting = [o.manifest for o in by_id.values() if _fits(o.manifest, query)]
    for manifest in _best_first(fitting, query)[:MAX_REFUSALS]:
        if found := take(remote, by_id[manifest.id], trust, on_download, query.structure):
            return found
    return None


def take(
    remote: Remote,
    offer: shortlists.Offer,
    trust: Trust,
    on_download: OnDownload,
    structure: bytes = b"",
) -> Download | None:
    """Downloads an entry that a shortlist offers. The offer may be stale, or forged."""
    with suppress(CorruptArtifact, UntrustedArtifact):
        return _download(remote, offer, trust, on_download, structure)
    return None


def find(
    remote: Remote,
    query: Query,
    trust: Trust,
    problems: list[WarmpipeError],
    on_download: OnDownload,
) -> Download | None:
    """Downloads the best trusted, undamaged entry. Reasons to refuse others go to `problems`."""
    for manifest in islice(_candidates(remote, query, problems), MAX_REFUSALS):
        signatures = download.signatures(remote, remote.files(remote_paths.signatures(manifest)))
        try:
            offer = shortlists.Offer(manifest, signatures, b"")
            return _download(remote, offer, trust, on_download, query.structure)
        except (CorruptArtifact, UntrustedArtifact) as error:
            problems.append(error)
    return None


def _download(
    remote: Remote, offer: shortlists.Offer, trust: Trust, on_download: OnDownload, structure: bytes
) -> Download:
    manifest = offer.manifest
    kept = trust.admit(manifest, offer.signatures, remote.name)
    on_download(manifest.size_bytes)
    at_hand = {"interface": offer.interface, "structure": structure}.items()
    held = {
        role: data
        for role, data in at_hand
        if manifest.blobs[role] == BlobRef(sha256(data), len(data))
    }
    return manifest, download.blobs(remote, manifest, held), kept


def _fits(manifest: Manifest, query: Query) -> bool:
    is_retired = any(retired.differences(manifest.key, query.structure))
    return not (is_retired or matching.differences(manifest.key, query.request))


def _best_first(manifests: list[Manifest], query: Query) -> list[Manifest]:
    """Those of an acceptable revision: the same revision first, and then the better slot."""

    def is_other(manifest: Manifest) -> bool:
        return manifest.key.model.revision != query.request.key.model.revision

    wanted = (each for each in manifests if query.share_revisions or not is_other(each))
    return sorted(wanted, key=lambda each: (is_other(each), query.folders.index(each.key.folder)))


def _candidates(remote: Remote, query: Query, problems: list[WarmpipeError]) -> Iterator[Manifest]:
    """The manifests that fit, best first."""
    request, slots = query.request, query.folders
    revision = request.key.model.revision
    seen: set[str] = set()

    def fitting(paths: Iterable[str]) -> list[Manifest]:
        unseen = [path for path in dict.fromkeys(paths) if path not in seen]
        seen.update(unseen)
        found = download.manifests(remote, unseen, problems)
        return [manifest for manifest in found if _fits(manifest, query)]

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
        yield from _best_first(found, query)
    if unread := len(listed - seen):
        problems.append(
            CacheMiss(
                f"{remote.name} has {unread} more entries for this call than a miss reads. "
                "`cachectl pull --this-machine` looks at them all."
            )
        )
