"""Provides the graph for a call: from memory, from the cache, or as the miss policy says."""

import copy
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from warmpipe import conditions, explain
from warmpipe.errors import (
    ArtifactMismatch,
    CacheMiss,
    CompileError,
    CorruptArtifact,
    StoreError,
    WarmpipeError,
)
from warmpipe.graph.failures import Disagreement
from warmpipe.graph.runner import Runner
from warmpipe.graph.state.call import Call
from warmpipe.pipeline.background import Background
from warmpipe.pipeline.builder import Builder
from warmpipe.pipeline.options import OnMiss, Options
from warmpipe.pipeline.reporting import Reporter
from warmpipe.resolver import Found, Resolver, Wanted

# How long a miss stands before the cache is asked again; another machine may fill it.
_MISS_SECONDS = 30
_MAX_REMEMBERED_CALLS = 4096

_ADVICE: dict[OnMiss, str] = {
    "compile": "Compiling a graph that fits.",
    "background": "Running eagerly while a graph that fits is compiled.",
    "eager": explain.BUILD_ADVICE,
    "raise": explain.BUILD_ADVICE,
}


class Pending(CacheMiss):
    """The graph is being built in the background."""


class Ready(NamedTuple):
    entry: Found
    runner: Runner


class Provider:
    """Holds no module and no weights, so it keeps no pipeline alive."""

    def __init__(self, resolver: Resolver, options: Options, reporter: Reporter) -> None:
        resolver.must_store = options.ahead_of_time
        self.background = Background()
        self._resolver = resolver
        self._options = options
        self._reporter = reporter
        self._builder = Builder(resolver, options, reporter)
        self._ready: dict[object, list[Ready]] = {}
        self._runners: dict[tuple[str, torch.device], Runner] = {}
        self._refused: dict[object, tuple[float, WarmpipeError]] = {}
        self._doubted: set[object] = set()
        self._lock = threading.Lock()

    def graph_for(self, call: Call, model: str, *, warming: bool) -> Ready:
        """Raises a `WarmpipeError` that says why there is none."""
        for ready in self._ready.get(call.signature, ()):
            needed = ready.entry.manifest.key.call.conditions
            values = call.request.variables if needed else {}
            if all(conditions.holds(condition, values) for condition in needed):
                return ready
        until, refusal = self._refused.get(call.identity, (0, None))
        if refusal and not warming and time.monotonic() < until:
            raise copy.copy(refusal)
        try:
            ready = self._obtain(call, self._wanted(call, model), warming)
        except Pending:
            raise
        except WarmpipeError as error:
            if self._options.on_miss != "raise":
                self._refuse(call.identity, error)
            raise
        self._ready.setdefault(call.signature, []).append(ready)
        return ready

    @property
    def built(self) -> set[str]:
        """The ids of the entries that were compiled here."""
        return self._builder.built

    def _wanted(self, call: Call, model: str) -> Wanted:
        options = self._options
        only_dynamic = options.dynamic and options.ahead_of_time
        structure = call.fingerprint.structure
        kind = only_dynamic, options.ahead_of_time
        return Wanted(call.request, model, structure, options.share_revisions, *kind)

    def close(self) -> None:
        self.background.cancelled.set()
        self._ready.clear()
        self._runners.clear()

    def _obtain(self, call: Call, wanted: Wanted, warming: bool) -> Ready:
        started = time.monotonic()
        if found := self._resolver.find(wanted):
            try:
                return self._load(found, call.device, started)
            except CorruptArtifact as error:
                self._resolver.reject(found, error)

        policy = self._options.on_miss
        if policy == "background" and warming:
            policy = "compile"
        miss = self._resolver.explain_miss(wanted, _ADVICE[policy])
        self._count_miss(miss)
        if policy in ("eager", "raise"):
            self._builder.refuse_known_failure(call.request)
            raise miss

        def announce() -> None:
            if isinstance(miss, ArtifactMismatch):
                self._reporter.warn_once(str(miss), str(miss))

        if policy == "compile":
            found = self._builder.build(call, wanted, announce)
            return self._load(found, call.device, time.monotonic())
        raise self._build_in_background(call, wanted, announce)

    def _build_in_background(
        self, call: Call, wanted: Wanted, announce: Callable[[], None]
    ) -> Pending:
        identity, kind = call.identity, call.request.key.model.component
        pending = Pending(f"{kind} is being compiled")
        with self._lock:
            if isinstance(self._refused.get(identity, (0, None))[1], Pending):
                return pending  # Another thread got here first.
            self._refuse(identity, pending)
        try:
            finish = self._builder.prepare(call, wanted, announce)
        except BaseException:
            self._refused.pop(identity, None)
            raise

        def work() -> None:
            try:
                finish(self.background.cancelled)
            except Exception as error:
                self._background_failed(identity, kind, error)
            else:
                self._refused.pop(identity, None)

        self.background.start(work)
        return pending

    def _background_failed(self, identity: object, kind: str, error: Exception) -> None:
        if isinstance(error, Disagreement) and identity not in self._doubted:
            # Weights edited in place since the trace would explain it, so try once more.
            self._doubted.add(identity)
            self._refused.pop(identity, None)
        elif not self.background.cancelled.is_set():
            failure = error if isinstance(error, WarmpipeError) else CompileError(repr(error))
            self._refuse(identity, failure)
            self._reporter.warn_eager(kind, failure)

    def _refuse(self, identity: object, error: WarmpipeError) -> None:
        """Keeps a copy, since the error's traceback holds the module."""
        if len(self._refused) >= _MAX_REMEMBERED_CALLS:
            self._refused.clear()
        lasting = isinstance(error, CompileError | StoreError | Pending)
        self._refused[identity] = (
            math.inf if lasting else time.monotonic() + _MISS_SECONDS,
            copy.copy(error),
        )

    def _load(self, found: Found, device: torch.device, started: float) -> Ready:
        manifest = found.manifest
        # Revisions share a runner. Two graphs may have one library and still differ in interface.
        library = manifest.key.with_revision("").id, device
        with self._lock:
            if library not in self._runners:
                self._runners[library] = Runner(manifest.key, found.blobs, device)
                if manifest.id not in self._builder.built:
                    spent = time.monotonic() - started
                    saved = max(0.0, manifest.build_seconds - spent)
                    self._reporter.add(loads=1, seconds_spent=spent, seconds_saved=saved)
                    self._resolver.store.count("hit", seconds=saved)
            return Ready(found, self._runners[library])

    def _count_miss(self, miss: WarmpipeError) -> None:
        reason = "no entry"
        if isinstance(miss, ArtifactMismatch):
            self._reporter.add(refusals=1)
            reason = miss.differences[0].field
        self._resolver.store.count("miss", reason=reason)
