"""Checks that this machine can build, load and share graphs."""

import os
import shlex
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from warmpipe.errors import CompileError, WarmpipeError
from warmpipe.store import files, mounts
from warmpipe.store.modes import Modes
from warmpipe.store.tree import Tree
from warmpipe.store.units import format_size
from warmpipe.system import file_locks, settings
from warmpipe.system.scratch import Scratch
from warmpipe.system.toolchain import require_compiler, require_gpu_tools, torch_has_cuda

Status = Literal["ok", "warning", "error"]
Finding = tuple[Status, str]

_ROOM_TO_LOAD = 50_000_000
_ROOM_TO_BUILD = 1_000_000_000


class Check(msgspec.Struct, frozen=True):
    name: str
    status: Status
    """With a warning, cached graphs can still be used. With an error, they may not load."""
    detail: str


def examine(tree: Tree) -> list[Check]:
    checks: dict[str, Callable[[Tree], Finding]] = {
        "compiler": _compiler,
        "gpu builds": _gpu_builds,
        "temporary folder": _temporary_folder,
        "permissions": _permissions,
        "mount": _mount,
        "locks": _locks,
        "format": _format,
    }
    results = []
    for name, check in checks.items():
        try:
            results.append(Check(name, *check(tree)))
        except (OSError, WarmpipeError) as error:
            results.append(Check(name, "error", str(error)))
    return results


def _compiler(tree: Tree) -> Finding:
    try:
        return "ok", str(require_compiler())
    except CompileError as error:
        return "warning", f"this machine can load graphs but not build them: {error}"


def _gpu_builds(tree: Tree) -> Finding:
    if not torch_has_cuda():
        return "ok", "this torch is not a CUDA build"
    try:
        require_gpu_tools()
    except CompileError as error:
        return "warning", f"this machine can load GPU graphs but not build them: {error}"
    return "ok", "Triton, and the headers of Python and CUDA, are there"


def _temporary_folder(tree: Tree) -> Finding:
    folder = settings.temp_dir()
    with Scratch() as scratch:
        free = shutil.disk_usage(scratch).free
    if free < _ROOM_TO_BUILD:
        status: Status = "error" if free < _ROOM_TO_LOAD else "warning"
        fix = "Set WARMPIPE_TMPDIR to another folder."
        return status, f"{folder} is nearly full, with {format_size(free)} free. {fix}"
    return "ok", f"{folder}, {format_size(free)} free"


def _permissions(tree: Tree) -> Finding:
    root = shlex.quote(str(tree.root))
    share = f"To share it, its owner runs `chgrp -R GROUP {root} && chmod -R g+rwX {root}`."
    with tree.access("read"):
        if not tree.root.exists():
            if os.access(_nearest_existing(tree.root), os.W_OK | os.X_OK):
                return "ok", f"{tree.root} will be made by the first build"
            return "error", f"{tree.root} does not exist, and this user can't make it."
        modes = Modes.of(tree.root)
        is_shared = modes.folder & stat.S_IWGRP
        for path in _walk(tree.top):
            needed = os.R_OK | (os.X_OK if os.path.isdir(path) else 0)
            if (found := files.status(path)) is None:
                continue
            if not os.access(path, needed):
                return "error", f"this user can't read {path}. {share}"
            is_open = found.st_mode & stat.S_IWGRP and found.st_gid == modes.group
            if is_shared and stat.S_ISDIR(found.st_mode) and not is_open:
                return "warning", f"the cache's group can't write to {path}. {share}"
    if "ro" in mounts.mount_of(tree.root).options:
        return "ok", "mounted read-only: it serves hits and stores nothing"
    if not os.access(tree.top if tree.top.exists() else tree.root, os.W_OK):
        return "warning", f"read-only for this user: it serves hits and stores nothing. {share}"
    writers = f"group {modes.group}" if is_shared else "its owner only"
    return "ok", f"writable by {'anyone' if modes.folder & stat.S_IWOTH else writers}"


def _mount(tree: Tree) -> Finding:
    mount = mounts.mount_of(tree.root)
    free = shutil.disk_usage(_nearest_existing(tree.root)).free
    version = next((f" ({option})" for option in mount.options if option.startswith("vers=")), "")
    detail = f"{mount.kind}{version}, {format_size(free)} free"
    if free < _ROOM_TO_LOAD and "ro" not in mount.options:
        return "warning", f"{detail}. New graphs may not fit: run `cachectl prune`."
    if mount.is_nfs and "nocto" in mount.options:
        return "warning", f"{detail}. Mount it without nocto, which hides other machines' writes."
    if mount.is_nfs and mount.options & {"soft", "softerr"}:
        return "warning", f"{detail}. Mount it hard: on a soft mount, a slow server is an error."
    return "ok", detail


def _locks(tree: Tree) -> Finding:
    slower = "Leases stand in for them, and take longer to notice a dead builder."
    folder = _nearest_existing(tree.staging)
    if not os.access(folder, os.W_OK):
        return "ok", "a read-only cache needs none"
    if mounts.mount_of(tree.root).is_fuse:
        return "ok", f"file locks are not used on FUSE. {slower}"
    path = files.temporary_name(folder)
    try:
        with file_locks.locked(path, 0o600) as first, file_locks.locked(path, 0o600) as second:
            excludes = first is True and second is False
    finally:
        files.remove(path)
    if not excludes:
        return "warning", f"file locks don't work here. {slower}"
    mount = mounts.mount_of(tree.root)
    if mount.is_nfs and not mount.server_keeps_locks:
        return "warning", f"with nolock or local_lock, file locks stay on this machine. {slower}"
    return "ok", "file locks work"


def _format(tree: Tree) -> Finding:
    if newer := tree.newer_formats():
        return "warning", f"left alone: {', '.join(newer)}. Upgrade warmpipe to use newer formats."
    return "ok", tree.top.name


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _walk(top: Path) -> Iterator[str]:
    """Yields every path below `top`, including the folders that can't be entered."""
    yield str(top)
    for parent, folders, names in os.walk(top):
        for name in (*folders, *names):
            if not files.TEMPORARY.fullmatch(name):
                yield os.path.join(parent, name)
