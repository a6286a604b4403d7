"""What S3, Google Cloud Storage and Azure Blob Storage share, as remotes."""

import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from warmpipe.errors import RemoteError
from warmpipe.remote import client_settings, threads
from warmpipe.remote.addresses import CloudAddress
from warmpipe.remote.backends.flat import FlatRemote
from warmpipe.remote.contract import Access, Changes, Listed
from warmpipe.remote.retries import Calls, RemoteTimeout, Unsettled
from warmpipe.system import forks

MAX_LISTED_FILES = 2_000_000
CHUNK_BYTES = 1 << 16

Page = tuple[dict[str, Listed], str | None]
"""The files on one page of a listing, and the token of the next page."""

_PAGE_BYTES = 1 << 20


class Refusal(Exception):
    """A store's reply with an error's status."""

    def __init__(self, status: int, code: str, message: str) -> None:
        self.status, self.code, self.message = status, code, message


class BadReply(Exception):
    """A reply of success that lacks what the store always sends. It proves nothing."""


class SharedLogin:
    """A provider's credentials, fetched once for all the remotes that a process opens.

    A fetch may run a program or ask a server. The provider's library renews what it fetched.
    """

    def __init__(self, *prefixes: str) -> None:
        """`prefixes` start the names of the provider's variables."""
        self._prefixes = prefixes
        self._lock = forks.ChildSafeLock()
        self.after_fork()
        forks.follow(self)

    def after_fork(self) -> None:
        """A child fetches its own, as credentials hold locks and connections."""
        self._login: Any = None
        self._settings: object = None

    def get(self, fetch: Callable[[], Any], other_settings: object) -> Any:
        """Returns the last `fetch()`, unless that found nothing or a setting has changed."""
        names = [name for name in os.environ if name.startswith(self._prefixes)]
        settings = {name: os.environ.get(name) for name in names}, other_settings
        with self._lock():
            if self._login is None or settings != self._settings:
                self._login = fetch()
                self._settings = settings
            return self._login


class Bucket(Calls):
    """Single requests to one bucket. Each raises `Refusal`, `BadReply` or its client's errors."""

    credentials: str
    """Where the credentials come from, for messages."""
    timeouts: tuple[type[Exception], ...]
    connection_errors: tuple[type[Exception], ...]

    def __init__(self, address: CloudAddress, access: Access) -> None:
        super().__init__(str(address), access)
        self._bucket = address.bucket
        self.repeat(self._connect)

    @abstractmethod
    def _connect(self) -> None:
        """Reads the provider's settings, and makes its client."""

    @abstractmethod
    def page(self, prefix: str, token: str | None) -> Page: ...

    @abstractmethod
    def get(self, name: str, limit: int) -> bytes: ...

    @abstractmethod
    def put(self, name: str, data: bytes, *, only_new: bool = False) -> None: ...

    @abstractmethod
    def delete(self, name: str) -> None: ...

    def _translate(self, error: Exception) -> RemoteError:
        if isinstance(error, Refusal):
            return self._refusal(error)
        if isinstance(error, self.timeouts):
            return RemoteTimeout(self._name, self._access.timeout)
        said = client_settings.without_secrets(error)
        if isinstance(error, (BadReply, *self.connection_errors)):
            return Unsettled(f"the connection to {self._name} failed ({said}).")
        return RemoteError(f"{self._name} failed: {said}. Check {self.credentials}.")

    def _refusal(self, reply: Refusal) -> RemoteError:
        if reply.code in ("NoSuchBucket", "ContainerNotFound"):
            return RemoteError(
                f"there is no bucket {self._bucket} for {self._name}. Check its name and the "
                "endpoint, or create it: warmpipe does not."
            )
        words = client_settings.without_secrets(f"{reply.code}: {reply.message}".strip(": "))
        said = f"{self._name} answered {reply.status}."
        if words:
            said = f"{self._name} answered {reply.status} ({words})."
        if reply.status in (401, 403):
            return RemoteError(
                f"{said} Check the credentials ({self.credentials}) and their rights: reading "
                "needs get and list, a push needs put, and replacing or removing needs delete."
            )
        if reply.status == 429 or reply.code in ("SlowDown", "ServerBusy"):
            return self._rate_limited(said)
        if re.fullmatch("AuthorizationHeaderMalformed|PermanentRedirect", reply.code):
            return RemoteError(f"{said} Set AWS_REGION to the bucket's.")
        if reply.status in (408, 409) or reply.status >= 500 or reply.code == "RequestTimeout":
            return Unsettled(said)
        return RemoteError(said)


class CloudRemote(FlatRemote):
    """A prefix in a bucket."""

    _calls: Bucket

    def __init__(self, bucket: type[Bucket], address: CloudAddress, access: Access) -> None:
        super().__init__(str(address), access, bucket(address, access))
        self.kind = address.kind
        self._root = f"{address.prefix}/" if address.prefix else ""

    def files(self, folder: str) -> dict[str, Listed]:
        found: dict[str, Listed] = {}
        for count, page in enumerate(self._pages(f"{self._root}{folder}/")):
            found |= {name.removeprefix(self._root): file for name, file in page.items()}
            if max(len(found), 100 * count) > MAX_LISTED_FILES:
                raise RemoteError(f"the remote's {folder} has more than {MAX_LISTED_FILES} files.")
        return found

    def read(self, path: str, limit: int) -> bytes | None:
        name = f"{self._root}{path}"

        def get() -> bytes | None:
            try:
                return self._get(name, limit)
            except Refusal as reply:
                if reply.code != "AccessDenied":
                    raise
            # Ceph also says this of an absent file. Only a listing can tell the two apart.
            if self._is_unlisted(name):
                return None
            return self._get(name, limit)  # It may have arrived since the first try.

        return self._calls.repeat(get, limit)

    def change(self, changes: Changes) -> None:
        def apply(path: str) -> None:
            data = changes[path]
            if data is None:
                self._write(partial(self._delete, path))
            else:
                self._write(partial(self._calls.put, f"{self._root}{path}", data), _share(data))

        list(threads.concurrently(apply, changes))

    def create(self, path: str, data: bytes) -> bool | None:
        def put() -> bool | None:
            try:
                self._calls.put(f"{self._root}{path}", data, only_new=True)
            except Refusal as reply:
                if reply.status == 412 or reply.code == "BlobAlreadyExists":
                    return False
                if reply.status == 501:
                    return None
                raise
            return True

        return self._write(put, _share(data))

    def _get(self, name: str, limit: int) -> bytes | None:
        try:
            return self._calls.get(name, limit)
        except Refusal as reply:
            if not _says_absent(reply):
                raise
        return None

    def _is_unlisted(self, name: str) -> bool:
        """Whether one page of a listing shows that there is no such file."""
        files, next_page = self._calls.page(name, None)
        return name not in files and not next_page

    def _pages(self, prefix: str) -> Iterator[dict[str, Listed]]:
        token = None
        while True:
            page, token = self._calls.repeat(partial(self._calls.page, prefix, token), _PAGE_BYTES)
            yield page
            if not token:
                return

    def _delete(self, path: str) -> None:
        try:
            self._calls.delete(f"{self._root}{path}")
        except Refusal as reply:
            if not _says_absent(reply):
                raise


def _says_absent(reply: Refusal) -> bool:
    """Whether the store itself says so. A bare 404 may come from a proxy."""
    return reply.code in ("NoSuchKey", "BlobNotFound")


def _share(data: bytes) -> int:
    """The size to allow time for, since several uploads share the link."""
    return len(data) * threads.REQUESTS_AT_ONCE
