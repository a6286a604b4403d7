"""Single requests to a cloud's object store, through obstore.

obstore's threads don't survive a fork, and a child that inherits it hangs. So such a child makes
each request in a new process, which runs this module.
"""

import builtins
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from obstore import exceptions

from warmpipe.errors import CorruptArtifact, RemoteError
from warmpipe.remote.addresses import CloudAddress
from warmpipe.remote.backends import cloud_errors, cloud_settings
from warmpipe.remote.reading import download

_IMPORTED_IN = os.getpid()
_CHUNK_BYTES = 1 << 16
_ERRORS: dict[str, type[Exception]] = {
    "CorruptArtifact": CorruptArtifact,
    "RemoteError": RemoteError,
}


def sender(address: CloudAddress, timeout: float) -> Callable[..., Any]:
    """Returns a function that sends a request, given a `_Requests` method's name and arguments."""
    if os.getpid() != _IMPORTED_IN:
        return partial(_send_from_helper, address, timeout)
    requests = _Requests(address, timeout)
    return lambda verb, *arguments: getattr(requests, verb)(*arguments)


class _Requests:
    def __init__(self, address: CloudAddress, timeout: float) -> None:
        open_store = cloud_settings.opener(address)
        # Writes get no read timeout, because it would also run while a large body is being sent.
        self._reader, self._writer = open_store(timeout), open_store(None)

    def list(self, folder: str, limit: int) -> builtins.list[tuple[str, int, str, float]]:
        rows = []
        for page in self._reader.list(folder, chunk_size=1000):
            for file in page:
                tag = (file["e_tag"] or "").strip('"')
                rows.append((file["path"], file["size"], tag, file["last_modified"].timestamp()))
            if len(rows) > limit:
                raise RemoteError(f"the remote's {folder} has more than {limit} files.")
        return rows

    def get(self, path: str, limit: int) -> bytes | None:
        try:
            return download.joined(self._reader.get(path).stream(_CHUNK_BYTES), limit)
        except FileNotFoundError as error:
            if cloud_errors.is_missing_bucket(error):
                raise
            return None

    def exists(self, path: str) -> bool:
        with suppress(FileNotFoundError):
            self._reader.head(path)
            return True
        return False

    def put(self, path: str, data: bytes) -> None:
        self._writer.put(path, data, use_multipart=False)

    def create(self, path: str, data: bytes) -> bool | None:
        try:
            self._writer.put(path, data, mode="create")
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            return False
        except Exception as error:
            if isinstance(error, NotImplementedError) or cloud_errors.status(error) == 501:
                return None
            raise
        return True

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._writer.delete(path)

    def move(self, source: str, target: str) -> None:
        with suppress(FileNotFoundError):
            self._writer.rename(source, target)


def _send_from_helper(address: CloudAddress, timeout: float, *request: object) -> Any:
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=msgspec.msgpack.encode([address, timeout, request]),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        check=False,
    )
    if not done.stdout:
        raise RuntimeError(done.stderr.decode(errors="replace")[-300:])
    kind, result = msgspec.msgpack.decode(done.stdout)
    if kind:
        raise _ERRORS.get(kind, RuntimeError)(result)
    return result


def _answer() -> None:
    address, timeout, request = msgspec.msgpack.decode(sys.stdin.buffer.read())
    try:
        answer = "", sender(CloudAddress(*address), timeout)(*request)
    except Exception as error:
        answer = type(error).__name__, str(error)
    sys.stdout.buffer.write(msgspec.msgpack.encode(answer))


if __name__ == "__main__":
    _answer()
