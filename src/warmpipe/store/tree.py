"""Where each thing lies in a cache folder, and whether the folder may be used."""

import errno
import os
import re
import shlex
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from warmpipe.errors import StoreError
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import FORMAT_VERSION, Claims, Manifest
from warmpipe.store import files
from warmpipe.system import settings, signals

# Only names of these forms are ours. Nothing else is ever read or removed.
DIGEST = re.compile("[0-9a-f]{64}")
SHARD = re.compile("[0-9a-f]{2}")
KEY_FOLDER = re.compile("[0-9a-f]{16}")
KEY_FILE = re.compile(r"[0-9a-f]{64}\.json")
KEY_DEPTH = 3

_FORMAT = re.compile("v[1-9][0-9]{0,3}")
_ELSEWHERE = "or set WARMPIPE_CACHE_DIR to another folder"
_FREE_SPACE = f"Free some space with `cachectl prune`, {_ELSEWHERE}."
_ASK_FOR_ACCESS = f"Ask its owner for access (`cachectl doctor` says how), {_ELSEWHERE}."
_FIXES = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EACCES: _ASK_FOR_ACCESS,
    errno.EPERM: _ASK_FOR_ACCESS,
    errno.EROFS: f"Mount it writable, {_ELSEWHERE}.",
    errno.ENOTDIR: f"The cache must be a folder: check the path, {_ELSEWHERE}.",
}


class Tree:
    """The paths inside one cache folder, and the way to write to them."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.top = root / f"v{FORMAT_VERSION}"
        self.entries = self.top / "entries"
        self.blobs = self.top / "blobs"
        self.pins = self.top / "pins"
        self.used = self.top / "used"
        self.signatures = self.top / "signatures"
        self.failures = self.top / "failures"
        self.locks = self.top / "locks"
        self.stats = self.top / "stats"
        self.compared = self.top / "compared"
        self.damaged = self.top / "damaged"
        self.usage = self.top / "usage.json"
        self.staging = self.top / "tmp"

    def manifest(self, key: Key) -> Path:
        return self.entries / key.folder / f"{key.id}.json"

    def failure(self, key: Key) -> Path:
        return self.failures / key.folder / f"{key.id}.json"

    def blob(self, digest: str) -> Path:
        return self.blobs / digest[:2] / digest

    def signatures_of(self, manifest: Manifest | Claims) -> Path:
        return self.signatures / manifest.checksum[:2] / manifest.checksum

    def write(
        self, path: Path, data: bytes, *, replace: bool = False, durable: bool = True
    ) -> bool:
        if replace and os.path.isdir(path):  # A rename can't replace a folder with a file.
            self.set_aside(path)
        return files.write(self.root, self.staging, path, data, replace=replace, durable=durable)

    def refresh(self, folder: Path) -> None:
        files.refresh(self.root, folder)

    def set_aside(self, path: files.AnyPath) -> None:
        """Moves a damaged file to `damaged/`, where it can be inspected until it is pruned."""
        files.make_folder(self.root, self.damaged)
        files.move(path, self.damaged / f"{os.path.basename(path)}.{os.urandom(8).hex()}")

    def newer_formats(self) -> list[str]:
        return sorted(
            child.name
            for child in files.children(self.root, _FORMAT)
            if int(child.name[1:]) > FORMAT_VERSION and child.is_dir()
        )

    def check_access(self) -> None:
        if os.name != "posix":
            raise StoreError("the cache needs POSIX files and locks. On Windows, use WSL.")
        for folder in (self.root, self.top, self.entries, self.blobs):
            try:
                mode = os.stat(folder).st_mode
            except FileNotFoundError:
                continue
            if not stat.S_ISDIR(mode):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder))
            if mode & stat.S_IWOTH and not settings.flag("ALLOW_WORLD_WRITABLE"):
                raise StoreError(self._world_writable(folder, mode))

    @contextmanager
    def access(self, verb: str) -> Iterator[None]:
        """Checks the folder first, and turns an `OSError` into a `StoreError` with advice."""
        try:
            self.check_access()
            yield
        except OSError as error:
            signals.raise_interruption(error)
            fix = _FIXES.get(error.errno or 0, "Run `cachectl doctor` to check the mount.")
            where = f" ({error.filename})" if error.filename else ""
            cause = f"{error.strerror or error}{where}"
            raise StoreError(f"can't {verb} the cache {self.root}: {cause}. {fix}") from error

    def _world_writable(self, folder: Path, mode: int) -> str:
        if mode & stat.S_ISVTX:  # A folder such as /tmp, which must stay as it is.
            fix = "Use a folder of your own inside it"
        else:
            fix = f"Run `chmod -R o-w {shlex.quote(str(self.root))}` and share it through a group"
        return (
            f"anyone can write to {folder}, and a cache's entries are code that this process "
            f"would run. {fix}, or set WARMPIPE_ALLOW_WORLD_WRITABLE=1."
        )


def key_files(folder: files.AnyPath, depth: int = KEY_DEPTH) -> Iterator[str]:
    """Yields the paths of the `<id>.json` files that lie `depth` folders below `folder`."""
    for slot in key_folders(folder, depth):
        for child in files.children(slot, KEY_FILE):
            yield child.path


def key_folders(folder: files.AnyPath, depth: int) -> Iterator[str]:
    if depth == 0:
        yield os.fspath(folder)
        return
    for child in files.children(folder, KEY_FOLDER):
        if child.is_dir(follow_symlinks=False):
            yield from key_folders(child.path, depth - 1)


def id_of(key_file: str) -> str:
    return key_file.rpartition("/")[2].removesuffix(".json")
