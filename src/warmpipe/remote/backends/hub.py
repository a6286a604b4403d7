"""A model repo on the Hugging Face Hub, as a remote.

Listings and downloads use the client's session, and not its helpers: those have no timeout and
no size limit, log each retry, and keep bytes in the client's cache before anyone has hashed them.
"""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from urllib.parse import quote, urlsplit

import msgspec
from huggingface_hub import CommitOperationAdd, HfApi, constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
)

from warmpipe.errors import CorruptArtifact, RemoteError
from warmpipe.remote import remote_paths, threads
from warmpipe.remote.addresses import HubAddress
from warmpipe.remote.backends.contract import Unsettled, Upload
from warmpipe.remote.backends.hub_calls import LOGIN_ADVICE, HubCalls, NoSuchRepo

MAX_LISTING_PAGES = 2000

_CARD_PATH = "README.md"
_CARD = """\
---
tags:
- warmpipe
---

# Compiled graphs

A warmpipe cache: compiled graphs for diffusers pipelines, with no weights.

    cachectl pull hf://{repo_id} --trust-key team.pub

The entries are native code. Get the public key from their builder, never from this repo.
"""


class _Listed(msgspec.Struct):
    type: str
    path: str
    size: int = 0


class HubRemote:
    def __init__(self, address: HubAddress, timeout: float, *, push: bool, public: bool) -> None:
        self.name = str(address)
        self.commit: str | None = None
        if constants.is_offline_mode():
            raise RemoteError(f"{self.name} can't be asked offline. Unset HF_HUB_OFFLINE.")
        self._address = address
        self._public = public
        self._calls = HubCalls(address, timeout)
        self._headers = self._calls.repeat(partial(_headers, need_token=push))
        self._calls.token = self._headers.get("authorization", "").removeprefix("Bearer ")
        self._api = HfApi(token=self._calls.token or False, library_name="warmpipe")
        self._card_settled = False
        try:
            self._pin()
        except NoSuchRepo:
            # A new repo would have no other branch.
            if not push or address.revision not in (None, constants.DEFAULT_REVISION):
                raise

    def files(self, folder: str) -> dict[str, int]:
        found: dict[str, int] = {}
        if self.commit is None:
            return found
        query = "recursive=true"
        for _ in range(MAX_LISTING_PAGES):
            rows, query = self._calls.repeat(partial(self._page, folder, query))
            found.update((row.path, row.size) for row in rows if row.type == "file")
            if not query:
                return found
        raise RemoteError(f"the listing of {self.name} has more than {MAX_LISTING_PAGES} pages.")

    def read(self, path: str, limit: int) -> bytes | None:
        if self.commit is None:
            return None
        return self._calls.repeat(partial(self._download, path, limit), limit)

    def add(self, uploads: Sequence[Upload]) -> None:
        """One commit, on top of the pinned one or not at all."""
        if self.commit is None:
            self._create()
        files = self._card()
        for manifest, blobs, missing, signatures in uploads:
            files |= {remote_paths.blob(manifest.blobs[role]): blobs[role] for role in missing}
            files |= {remote_paths.signature(manifest, data): data for data in signatures}
            if blobs:
                files[remote_paths.manifest(manifest.key)] = manifest.encode()
        additions = [CommitOperationAdd(path, data) for path, data in files.items()]
        # Without Xet the client sends several files from a pool of threads that it waits for at
        # exit, so one silent upload would keep the process alive for ever.
        has_xet = not constants.HF_HUB_DISABLE_XET and find_spec("hf_xet")
        groups = [additions] if has_xet else _binaries_apart(additions)
        list(threads.concurrently(self._send, groups))
        commit = partial(
            self._api.create_commit,
            self._address.repo_id,
            additions,
            commit_message=f"Add to {len(uploads)} warmpipe entries",
            revision=self._address.revision,
            parent_commit=self.commit,
        )
        self.commit = self._calls.write(commit, _size(additions)).oid
        self._card_settled = True

    def _pin(self) -> None:
        ask = partial(
            self._api.model_info,
            self._address.repo_id,
            revision=self._address.revision,
            expand=["sha"],
            timeout=self._calls.timeout,
        )
        self.commit = self._calls.repeat(ask).sha
        if not isinstance(self.commit, str) or not constants.REGEX_COMMIT_OID.fullmatch(
            self.commit
        ):
            raise RemoteError(f"{self.name} did not name a commit. Is HF_ENDPOINT a Hub?")

    def _create(self) -> None:
        repo_id = self._address.repo_id
        self._calls.write(
            partial(self._api.create_repo, repo_id, private=not self._public, exist_ok=True)
        )
        self._pin()
        if self.files(remote_paths.ENTRIES):
            raise Unsettled(f"another push created {self.name} at the same time.")

    def _card(self) -> dict[str, bytes]:
        try:
            if self._card_settled or self.read(_CARD_PATH, 0) is not None:
                return {}
        except CorruptArtifact:  # It is longer than 0 bytes.
            return {}
        return {_CARD_PATH: _CARD.format(repo_id=self._address.repo_id).encode()}

    def _send(self, additions: list[CommitOperationAdd]) -> None:
        send = partial(
            self._api.preupload_lfs_files,
            self._address.repo_id,
            additions,
            revision=self._address.revision,
            free_memory=False,
            # The repo's own .gitignore could silently drop a blob, and keep its manifest.
            gitignore_content="# Nothing is ignored.\n",
        )
        self._calls.write(send, _size(additions) * threads.REQUESTS_AT_ONCE)

    def _page(self, folder: str, query: str) -> tuple[list[_Listed], str]:
        """Reads one page. Only the next link's query is kept, so the token stays on this host."""
        tree = f"{self._api.endpoint}/api/models/{self._address.repo_id}/tree/{self.commit}"
        response = get_session().get(
            f"{tree}/{quote(folder, safe='')}?{query}",
            headers=self._headers,
            timeout=self._calls.timeout,
        )
        try:
            hf_raise_for_status(response)
        except errors.EntryNotFoundError:
            return [], ""
        rows = msgspec.json.decode(response.content, type=list[_Listed])
        return rows, urlsplit(response.links.get("next", {}).get("url", "")).query

    def _download(self, path: str, limit: int) -> bytes | None:
        url = hf_hub_url(
            self._address.repo_id, path, revision=self.commit, endpoint=self._api.endpoint
        )
        headers = {**self._headers, "Accept-Encoding": "identity"}
        with get_session().stream(
            "GET", url, headers=headers, timeout=self._calls.timeout, follow_redirects=True
        ) as response:
            try:
                hf_raise_for_status(response)
            except errors.EntryNotFoundError:
                return None
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > limit:
                    raise CorruptArtifact(f"it has more than {limit} bytes")
            return bytes(data)


def _headers(*, need_token: bool) -> dict[str, str]:
    try:
        headers = build_hf_headers(token=need_token or None, library_name="warmpipe")
    except errors.LocalTokenNotFoundError:
        raise RemoteError(f"a push to the Hub needs a token. {LOGIN_ADVICE}") from None
    token = headers.get("authorization", "")
    if not (token.isascii() and token.isprintable()):
        # The HTTP library would quote the whole header in its complaint.
        raise RemoteError(f"the Hub token has characters that no token has. {LOGIN_ADVICE}")
    return headers


def _binaries_apart(additions: list[CommitOperationAdd]) -> list[list[CommitOperationAdd]]:
    """Groups files: each binary alone, and the text files, which need no upload, together."""
    binary = [each for each in additions if b"\0" in each.upload_info.sample]
    text = [each for each in additions if b"\0" not in each.upload_info.sample]
    return [text, *([each] for each in binary)]


def _size(additions: list[CommitOperationAdd]) -> int:
    return sum(each.upload_info.size for each in additions)
