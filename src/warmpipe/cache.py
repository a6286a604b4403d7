"""The public `Cache` class. Listing, pruning and syncing through it import no torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import replace

from warmpipe.keys.entry import Entry
from warmpipe.keys.ranges import Dynamic
from warmpipe.keys.recipe import Mode, checked_mode
from warmpipe.store import Store
from warmpipe.store.contents import counters
from warmpipe.store.contents.counters import CacheStats
from warmpipe.store.upkeep import commands
from warmpipe.store.upkeep.backend import Backend
from warmpipe.store.upkeep.filters import parse_filters, parse_sort
from warmpipe.store.upkeep.folder import FolderBackend
from warmpipe.store.upkeep.inventory import Described
from warmpipe.store.upkeep.plans import PruneReport, Rules
from warmpipe.store.upkeep.verify import VerifyReport, verify
from warmpipe.system import prebuilt, settings
from warmpipe.system.settings import PathLike

if TYPE_CHECKING:
    import torch

    from warmpipe.remote.sync.report import SyncReport
    from warmpipe.serving.single_graph import Graph
    from warmpipe.store.doctor import Check


class Cache:
    """A cache folder: `cache_dir`, or else `WARMPIPE_CACHE_DIR`, or else the user's default.

    With `max_size`, adding an entry removes the least recently used ones that no longer fit.
    `lock_timeout` is how many seconds to wait for another builder. An entry is named by any
    unique prefix of its id. With `remote`, a method works on that remote instead.
    """

    def __init__(
        self,
        cache_dir: PathLike | None = None,
        *,
        max_size: int | str | None = None,
        lock_timeout: float | None = None,
        remotes: Sequence[PathLike] | None = None,
        trust_keys: Sequence[PathLike] | None = None,
        trust_unsigned: bool | None = None,
        write_back: PathLike | Literal[False] | None = None,
        sign_key: PathLike | None = None,
    ) -> None:
        self._lock_timeout = settings.checked_lock_timeout(lock_timeout)
        self._store = Store.open(cache_dir, max_size)
        self._remotes = remotes
        self._trust_keys = trust_keys
        self._trust_unsigned = trust_unsigned
        self._write_back = write_back
        self._sign_key = sign_key

    def __repr__(self) -> str:
        return f"Cache({str(self.dir)!r})"

    @property
    def dir(self) -> Path:
        return self._store.root

    def compile(
        self,
        module: torch.nn.Module,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        revision: str | None = None,
        mode: Mode = "default",
        dynamic: Dynamic = False,
        retry: bool = False,
    ) -> Entry:
        """Builds the graph of this call, unless it is cached."""
        from warmpipe.lookup import Caches
        from warmpipe.serving.options import AttachOptions
        from warmpipe.serving.single_graph import compile_module

        options = AttachOptions(
            revision=revision,
            mode=checked_mode(mode),
            dynamic=dynamic,
            retry=retry,
            ahead_of_time=True,
        )
        caches = Caches.open(
            self._store,
            self._lock_timeout,
            remotes=self._remotes,
            trust_keys=self._trust_keys,
            trust_unsigned=self._trust_unsigned,
            write_back=self._write_back,
            sign_key=self._sign_key,
        )
        manifest = compile_module(caches, module, args, kwargs or {}, options)
        if caches.write_back:
            caches.write_back.finish()
        return self._store.describe(manifest)

    def load(self, entry_id: str, module: torch.nn.Module) -> Graph:
        """Loads a graph for the module's weights. Raises `ArtifactMismatch` if it doesn't fit."""
        from warmpipe.serving.single_graph import load_graph

        return load_graph(self._store, entry_id, module)

    def entries(
        self,
        *,
        filters: Iterable[str] = (),
        sort: str = "last_used",
        remote: PathLike | None = None,
    ) -> list[Entry]:
        """The entries that pass every filter, such as `"dtype=float16"` or `"size>10MB"`."""
        passes, order = parse_filters(filters), parse_sort(sort)
        return order(entry for entry, _ in listed(self._store, remote) if passes(entry))

    def prune(
        self,
        *,
        max_size: int | str | None = None,
        older_than: float | str | timedelta | None = None,
        filters: Iterable[str] = (),
        all: bool = False,
        dry_run: bool = False,
        remote: PathLike | None = None,
    ) -> PruneReport:
        """Removes unpinned entries, least recently used first, and clears leftovers.

        Filters alone remove every entry that passes. With a size or an age, they say which
        entries may go.
        """
        rules = Rules.parse(max_size, older_than, filters, all)
        return prune(self._store, remote, rules, dry_run=dry_run, lock_timeout=self._lock_timeout)

    def remove(
        self, *entry_ids: str, dry_run: bool = False, remote: PathLike | None = None
    ) -> PruneReport:
        """Removes entries by id or by model. Nothing goes unless all exist and are unpinned."""
        return commands.remove(
            self._backend(remote), entry_ids, self._store.pins(), dry_run=dry_run
        )

    def pin(self, *entry_ids: str, remote: PathLike | None = None) -> list[str]:
        """Protects entries from every prune. Returns their full ids."""
        return self._backend(remote).pin(entry_ids)

    def unpin(self, *entry_ids: str, remote: PathLike | None = None) -> list[str]:
        """Lets entries be pruned again. Returns their full ids."""
        return self._backend(remote).unpin(entry_ids)

    def verify(self, *, repair: bool = False, remote: PathLike | None = None) -> VerifyReport:
        """Rehashes everything. `repair` sets damaged entries aside, so that they are rebuilt.

        In a remote it restores them from this cache where it can, and removes the others
        unless they are pinned. There, an entry with no trusted signature is a problem too.
        """
        if remote is None:
            return verify(self._backend(None), repair=repair)
        from warmpipe.remote.trust import signing, signing_keys
        from warmpipe.remote.upkeep.backend import RemoteBackend

        self._store.check_access()
        own = signing_keys.read_own(self._sign_key) if repair else None
        trust = signing.Trust(self._trust_keys, self._trust_unsigned, own)
        return verify(RemoteBackend(remote, self._store, trust), repair=repair)

    def stats(self) -> CacheStats:
        """Hits, misses and time saved, over all the processes that share the cache."""
        return counters.stats(self._store.tree)

    def doctor(self) -> list[Check]:
        """Checks the compiler, the temporary folder, permissions, the mount and its locks."""
        from warmpipe.store.doctor import examine

        return examine(self._store.tree)

    def push(
        self,
        remote: PathLike,
        ids: Iterable[str] = (),
        *,
        filters: Iterable[str] = (),
        sign_key: PathLike | None = None,
        public: bool = False,
        dry_run: bool = False,
    ) -> SyncReport:
        """Copies entries, with their pins, to a folder, the Hub or an object store."""
        from warmpipe.remote.sync.commands import push

        return push(
            self._store,
            remote,
            ids,
            filters=filters,
            sign_key=self._sign_key if sign_key is None else sign_key,
            trust_keys=self._trust_keys,
            trust_unsigned=self._trust_unsigned,
            public=public,
            dry_run=dry_run,
        )

    def pull(
        self,
        remote: PathLike,
        *,
        filters: Iterable[str] = (),
        model: str | None = None,
        this_machine: bool = False,
        trust_keys: Sequence[PathLike] | None = None,
        trust_unsigned: bool | None = None,
        dry_run: bool = False,
    ) -> SyncReport:
        """Copies trusted entries from a remote. `this_machine` takes only those that run here."""
        from warmpipe.remote.sync.commands import pull

        machine = None
        if this_machine:
            from warmpipe.graph.device.machine import local_machines

            machine = local_machines()
        return pull(
            self._store,
            remote,
            filters=filters,
            model=model,
            machine=machine,
            trust_keys=self._trust_keys if trust_keys is None else trust_keys,
            trust_unsigned=self._trust_unsigned if trust_unsigned is None else trust_unsigned,
            dry_run=dry_run,
        )

    def _backend(self, remote: PathLike | None) -> Backend:
        return _open_backend(self._store, remote, self._lock_timeout)


def listed(store: Store, remote: PathLike | None) -> list[Described]:
    """The entries of the remote, or else of the cache, with their manifests."""
    if remote is None:
        return commands.entries(_open_backend(store, None, None))
    from warmpipe.remote.upkeep.backend import RemoteBackend

    return commands.entries(RemoteBackend(remote, store))


def prune(
    store: Store,
    remote: PathLike | None,
    rules: Rules,
    *,
    dry_run: bool,
    lock_timeout: float | None = None,
) -> PruneReport:
    """Prunes the remote. Without one, prunes the cache and this machine's precompiled files."""
    backend = _open_backend(store, remote, lock_timeout)
    if remote is not None:
        return commands.prune(backend, rules, store.pins(), dry_run=dry_run)
    report = commands.prune(backend, rules, set(), dry_run=dry_run)
    header_bytes = sum(prebuilt.prune(rules.leftovers_older_than, dry_run=dry_run))
    return replace(report, freed_bytes=report.freed_bytes + header_bytes, header_bytes=header_bytes)


def _open_backend(store: Store, remote: PathLike | None, lock_timeout: float | None) -> Backend:
    if remote is None:
        store.check_access()
        return FolderBackend(store.tree, lock_timeout)
    from warmpipe.remote.upkeep.backend import backend_for_changes

    return backend_for_changes(remote, store, lock_timeout)
