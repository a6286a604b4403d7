"""A model repo on the Hugging Face Hub, as a remote."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Self
from urllib.parse import quote

import msgspec
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, constants

from warmpipe.errors import RemoteError
from warmpipe.remote import kinds, remote_paths, threads
from warmpipe.remote.addresses import HubAddress
from warmpipe.remote.backends.hub_calls import HubCalls, NoSuchRepo
from warmpipe.remote.contract import Access, Changes, Listed, Upload
from warmpipe.remote.retries import Unsettled

_CHANGES_PER_COMMIT = 100  # The Hub advises 50 to 100.

# The Hub adds a line for each binary that matches no pattern, and refuses commits at 10 MiB.
_ATTRIBUTES_PATH = ".gitattributes"
_MAX_ATTRIBUTES_BYTES = 16 << 20
_BLOB_LINES = f"{remote_paths.BLOBS}/".encode()
_BLOB_PATTERN = _BLOB_LINES + b"** filter=lfs diff=lfs merge=lfs -text"

_OWN_NAMES = (_ATTRIBUTES_PATH, remote_paths.ENTRIES.partition("/")[0])


class _Row(msgspec.Struct):
    type: str
    path: str
    size: int = 0
    oid: str = ""


class HubRemote:
    """A repo at one commit. With `only_reads`, each request sees the branch's head instead."""

    kind = kinds.HUB_REPO
    takes_records = False  # They would use up the commits that graphs need.

    def __init__(self, address: HubAddress, access: Access) -> None:
        self.name = str(address)
        self.commit: str | None = None
        self._address, self._access = address, access
        self._calls = HubCalls(address, access)
        self._api = self._calls.api
        self._is_set_up = False
        if access.only_reads:
            self.commit = quote(address.revision or constants.DEFAULT_REVISION, safe="")
            return
        try:
            self._read_head()
        except NoSuchRepo:
            # A push may create the repo, but a new repo has only the default branch.
            if not access.push or address.revision not in (None, constants.DEFAULT_REVISION):
                raise

    def files(self, folder: str) -> dict[str, Listed]:
        if self.commit is None:
            return {}
        rows = self._calls.listing(f"{self._tree_url()}/{quote(folder, safe='')}", _Row)
        return {row.path: Listed(row.size, row.oid) for row in rows if row.type == "file"}

    def has_other_files(self) -> bool:
        """Whether the repo's root holds anything that is not warmpipe's, such as a model."""
        rows = self._calls.listing(self._tree_url(), _Row, recursive=False)
        return any(row.path not in _OWN_NAMES for row in rows)

    def read(self, path: str, limit: int) -> bytes | None:
        if self.commit is None:
            return None
        url = f"{self._api.endpoint}/{self._address.repo_id}/resolve/{self.commit}/{quote(path)}"
        return self._calls.download(url, limit)

    def claimed(self, work: str, *, among: str = "claims") -> AbstractContextManager[Self]:
        """Needs no claim, because a commit fails if another came first."""
        return nullcontext(self)

    def add(self, uploads: Sequence[Upload]) -> None:
        if self.commit is None:
            self._create()
        files: dict[str, bytes] = {}
        if not self._is_set_up:
            files |= self._attributes()
        for upload in uploads:
            files |= remote_paths.files_before_manifest(upload)
            if upload.blobs:
                files[remote_paths.manifest(upload.manifest.key)] = upload.manifest.encode()
        self._commit_in_order(files, f"Add to {len(uploads)} warmpipe entries")
        self._is_set_up = True

    def change(self, changes: Changes) -> None:
        self._commit_in_order(changes, "Tidy warmpipe's files")

    def create(self, path: str, data: bytes) -> None:
        """Does nothing. A repo has no leases, as their heartbeats would use up the commit quota."""

    def note_use(self, ids: Collection[str]) -> None:
        pass

    def _tree_url(self) -> str:
        return f"{self._api.endpoint}/api/models/{self._address.repo_id}/tree/{self.commit}"

    def _commit_in_order(self, changes: Changes, message: str) -> None:
        """Makes as many commits as the changes need."""
        items = list(changes.items())
        for start in range(0, len(items), _CHANGES_PER_COMMIT):
            self._commit(dict(items[start : start + _CHANGES_PER_COMMIT]), message)

    def _commit(self, changes: Changes, message: str) -> None:
        """Makes one commit. It fails if the branch has moved since this remote was opened."""
        additions = [CommitOperationAdd(p, data) for p, data in changes.items() if data is not None]
        deletions = [CommitOperationDelete(p) for p, data in changes.items() if data is None]
        # Without Xet the client sends several files from a pool of threads that it waits for at
        # exit, so one silent upload would keep the process alive for ever.
        if constants.HF_HUB_DISABLE_XET or not find_spec("hf_xet"):
            groups = _binaries_apart(additions)
        else:
            groups = [additions]
        list(threads.concurrently(self._send, filter(None, groups)))
        commit = partial(
            self._api.create_commit,
            self._address.repo_id,
            [*additions, *deletions],
            commit_message=message,
            revision=self._address.revision,
            parent_commit=self.commit,
        )
        self.commit = self._calls.once(commit, _size(additions), writes=True).oid

    def _read_head(self) -> None:
        ask = partial(
            self._api.model_info,
            self._address.repo_id,
            revision=self._address.revision,
            expand=["sha"],
            timeout=self._access.timeout,
        )
        self.commit = commit = self._calls.repeat(ask).sha
        if not isinstance(commit, str) or not constants.REGEX_COMMIT_OID.fullmatch(commit):
            raise RemoteError(f"{self.name} did not name a commit. Is HF_ENDPOINT a Hub?")

    def _create(self) -> None:
        repo_id, private = self._address.repo_id, not self._access.public
        create = partial(self._api.create_repo, repo_id, private=private, exist_ok=True)
        self._calls.once(create, writes=True)
        self._read_head()
        if self.files(remote_paths.ENTRIES):
            raise Unsettled(f"another push created {self.name} at the same time.")

    def _attributes(self) -> dict[str, bytes]:
        """Rewrites `.gitattributes`, if needed, to have one pattern for all blobs."""
        lines = (self.read(_ATTRIBUTES_PATH, _MAX_ATTRIBUTES_BYTES) or b"").splitlines()
        if [line for line in lines if line.startswith(_BLOB_LINES)] == [_BLOB_PATTERN]:
            return {}
        others = [line for line in lines if not line.startswith(_BLOB_LINES)]
        return {_ATTRIBUTES_PATH: b"\n".join([*others, _BLOB_PATTERN, b""])}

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
        self._calls.once(send, _size(additions) * threads.REQUESTS_AT_ONCE, writes=True)


def _binaries_apart(additions: list[CommitOperationAdd]) -> list[list[CommitOperationAdd]]:
    """Puts each file that LFS uploads in a group of its own, and all the others in one group."""

    def is_uploaded(each: CommitOperationAdd) -> bool:
        return each.path_in_repo.startswith((remote_paths.BLOBS, remote_paths.INDEX))

    text = [each for each in additions if not is_uploaded(each)]
    return [text, *([each] for each in additions if is_uploaded(each))]


def _size(additions: list[CommitOperationAdd]) -> int:
    return sum(each.upload_info.size for each in additions)
