"""Loads compiled libraries. A process loads each only once, since none can be unloaded."""

import contextlib
import ctypes
import os
import threading
from pathlib import Path
from typing import Any

import numpy
import torch

from warmpipe.errors import CorruptArtifact, StoreError
from warmpipe.graph import operators
from warmpipe.graph.torch_compat import internals
from warmpipe.keys import package
from warmpipe.keys.encoding import sha256
from warmpipe.system import forks, prebuilt, scratch

MAX_THREADS = 8
"""How many threads run one CPU library at once. Further ones wait."""

_INSTANCES = 3 * MAX_THREADS  # A forked child loses those that are running.
_OMP_PAUSE_SOFT = 1
_LARGEST_REUSED_BLOCK = 31 << 20  # In bytes. glibc always gives back a block of 32 MiB.


class Library:
    """A loaded library, which any thread may run. On a GPU, its device must be the current one."""

    def __init__(self, archive: bytes, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._instances = 1 if self._on_gpu else _INSTANCES
        self._running: set[int] = set()
        self._scratch = scratch.Scratch()
        try:
            self._run = self._load(archive, self._scratch.path, device)
        except BaseException:
            self._scratch.remove()
            raise
        # Kernels that are not inside the library are read from the folder when first used.
        if not (self._on_gpu and any(self._scratch.path.rglob("*.cubin"))):
            self._scratch.remove()
        if not self._on_gpu:
            _keep_freed_memory()
        self.after_fork()
        forks.follow(self)

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        # torch would wait for a free instance while holding Python's lock, which a run needs to
        # end.
        with self._turns:
            if not self._instances:
                raise RuntimeError("it was in use at too many forks")
            try:
                self._running.add(threading.get_ident())
                results = self._run(inputs)
                # Torch 2.8 goes on after an operator has failed, and leaves its result undefined.
                if operators.has_failed() or any(result is None for result in results):
                    raise RuntimeError("an operator failed")
                return results
            except RuntimeError as error:
                raise operators.take_failure() or error from None
            finally:
                self._running.discard(threading.get_ident())

    def after_fork(self) -> None:
        self._instances -= len(self._running)
        self._running.clear()
        turns = min(MAX_THREADS, self._instances)
        self._turns: Any = threading.Semaphore(turns) if turns > 1 else threading.Lock()

    def _load(self, archive: bytes, folder: Path, device: torch.device) -> internals.Run:
        """Loads a private copy of the verified bytes, which nobody can change or delete."""
        members = package.unpack(archive)
        libraries = [name for name in members if name.endswith(".so")]
        if len(libraries) != 1:
            raise CorruptArtifact(f"the package holds {len(libraries)} libraries, not one")
        try:
            for name, data in members.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
            if run := internals.load_library(folder / libraries[0], device, self._instances):
                return run
            (folder / "graph.pt2").write_bytes(package.pack(members))
            return internals.load_package(folder / "graph.pt2", device, self._instances)
        except OSError as error:
            raise scratch.unusable(error) from error
        except RuntimeError as error:
            if "failed to map segment" in str(error):
                raise scratch.unusable("it does not allow execution") from error
            raise StoreError(f"this machine can't load the graph: {error}") from error


_loaded: dict[tuple[str, torch.device], Library] = {}
_loading = forks.ChildSafeLock()


def load(archive: bytes, device: torch.device) -> Library:
    key = sha256(archive), device
    with _loading():
        if key not in _loaded:
            try:
                _loaded[key] = Library(archive, device)
            except scratch.NoRoom:
                if not prebuilt.give_way():
                    raise
                _loaded[key] = Library(archive, device)
        return _loaded[key]


def _keep_freed_memory() -> None:
    """Frees one large block, untouched. From then on, glibc keeps smaller ones for reuse.

    Otherwise it may give a step's buffers back to Linux, and each page costs a fault in each step.
    """
    numpy.empty(_LARGEST_REUSED_BLOCK, numpy.uint8)


def _end_openmp_threads() -> None:
    """Ends OpenMP's threads before a fork. A child would otherwise wait for them for ever."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_openmp_threads)
