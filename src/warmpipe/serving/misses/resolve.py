"""Gets the graph that the table lacks: from a cache, or as `on_miss` says."""

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from warmpipe.errors import ArtifactMismatch, CompileError, StoreError, WarmpipeError
from warmpipe.graph.call import Call, Signature
from warmpipe.graph.comparison.agreement import EVIDENCE_NOTE
from warmpipe.graph.device.machine import build_target
from warmpipe.graph.errors import (
    BadMoment,
    Disagreement,
    DynamicFault,
    ModelFault,
    OutOfMemory,
    RunFailure,
)
from warmpipe.graph.runtime.runner import Runner
from warmpipe.keys import divisions, explain
from warmpipe.keys.manifest import Found, Manifest
from warmpipe.lookup import Caches, Loaded, Lookup
from warmpipe.remote import ReadThrough
from warmpipe.serving import warmup
from warmpipe.serving.misses.builder import GraphBuilder, StillBuilding, own_error
from warmpipe.serving.misses.graphs import Divided, Failed, GraphTable, Missing, Ready
from warmpipe.serving.misses.refusals import RETRY_SECONDS, Setbacks
from warmpipe.serving.misses.sizing import Sizing
from warmpipe.serving.options import AttachOptions
from warmpipe.serving.stats import Reporter, logger

_MISS_SECONDS = 30
_ADVICE = {
    "compile": "Compiling a graph that fits.",
    "background": "Running eagerly while a graph that fits is compiled.",
}


class Traits(NamedTuple):
    """What a miss may need to know of the module. Finding out takes a walk over it."""

    is_divisible: Callable[[], bool]
    is_offloaded: Callable[[], bool]


class InParts(WarmpipeError):
    """An entry says that the module has no graph of its own."""

    def __init__(self, row: Divided) -> None:
        super().__init__(row.reason)
        self.entry = row.entry


class GraphSupplier:
    """Fills one attachment's table. It holds no module and no weight."""

    def __init__(self, caches: Caches, options: AttachOptions) -> None:
        self.caches = caches
        self.options = options
        self.table = GraphTable()
        self.reporter = Reporter()
        self.sizing = Sizing(options)
        self._setbacks = Setbacks(self.table, caches.store, options)
        self.builder = GraphBuilder(self.table, options, self._setbacks, self.sizing, self.reporter)

    def find_or_build(self, call: Call, model: str, traits: Traits) -> Ready:
        """Gets the call's graph, or raises why there is none. A rehearsal ignores past refusals.

        Where the module is at fault and can be served in parts, the cache is told.
        """
        if divided := self.table.entry_for(call, Divided):
            raise InParts(divided)
        try:
            return self._get(call, model, traits)
        except (ModelFault, Disagreement) as error:
            if not traits.is_divisible():
                raise
            divided = self._divide(call, model, error)
        raise InParts(divided)

    def _get(self, call: Call, model: str, traits: Traits) -> Ready:
        rehearsal, builder = warmup.current(), self.builder
        if not rehearsal and (refusal := self.table.refusal_for(call)):
            raise refusal
        policy, crew = self.options.on_miss, rehearsal and rehearsal.crew
        policy = "compile" if rehearsal and policy == "background" else policy
        if policy == "background":
            builder.background.resume()
        if policy == "background" or crew:
            builder.refuse_second_build(call)
        load = functools.partial(self._load, call.signature, time.monotonic())
        lookup = self._lookup(call, model, load)
        with self._noting_refusal(call):
            if ready := self._find(call, lookup, traits.is_divisible):
                return ready
            if self.builder.has_settled(call) and (
                ready := self._find(call, lookup, traits.is_divisible)
            ):
                return ready
            miss = self._count(lookup.explain_miss(_ADVICE.get(policy, explain.BUILD_ADVICE)))
            if policy not in _ADVICE:
                self._setbacks.refuse_known(call.request, warming=True)
                raise miss
            # Another thread would keep on a GPU, or bring back, what was to make room there.
            stays = call.device.type == "cpu" or not traits.is_offloaded()
            if policy == "background":
                raise builder.in_background(
                    call, lookup, miss, may_freeze=stays, is_divisible=traits.is_divisible
                )
            is_timed = call.request.key.recipe.mode != "default"  # Tuning must have the device.
            if crew and crew.takes(call.signature) and stays and not is_timed:
                return builder.with_crew(call, lookup, miss, crew)
            if crew:
                crew.wait()
            return self._build(call, lookup, miss, warming=bool(rehearsal))

    def entry_for(self, call: Call, model: str) -> Manifest:
        """Finds or builds the call's entry, and loads nothing."""
        lookup = self._lookup(call, model, lambda found: found.manifest)
        try:
            found = lookup.find() or (self.builder.has_settled(call) and lookup.find())
            return found or self._build(call, lookup, None, warming=True)
        finally:
            self.builder.collect_garbage()

    def pass_over(self, graph: Ready, call: Call, error: Disagreement) -> None:
        """Has only exact graphs serve a size at which a dynamic one is wrong."""
        self.builder.needing_exact.add(call.signature)
        self.table.remove(call.signature, graph)
        manifest = graph.entry.manifest
        message = f"graph {manifest.id[:8]} is not used for {manifest.key.model.component}"
        self.reporter.warn_once(manifest.id, f"{message} at this size: {error}")

    def note_failed_run(self, graph: Ready, error: WarmpipeError) -> None:
        """Has calls run eagerly for a while, where the graph would fail at each step."""
        if isinstance(error, OutOfMemory | RunFailure):
            self.builder.has_garbage = True
            if self.options.on_miss != "raise":
                graph.failure = Failed(
                    copy.copy(error), None, until=time.monotonic() + RETRY_SECONDS
                )

    def close(self) -> None:
        self.builder.background.cancelled.set()
        self.table.clear()

    def _find(
        self, call: Call, lookup: Lookup[Ready], is_divisible: Callable[[], bool]
    ) -> Ready | None:
        """A whole graph comes before an entry that divides the module, and the store first."""
        local = self.caches._replace(remotes=ReadThrough([]))
        for caches in (local, self.caches) if self.caches.remotes else (local,):
            if ready := dataclasses.replace(lookup, caches=caches).find():
                return ready
            if self.options.retry or not is_divisible():
                continue
            request = replace(call.request, key=divisions.key_for(call.request.key))
            search: Lookup[Any] = dataclasses.replace(
                lookup,
                caches=caches,
                request=request,
                folders=request.folders(only_own_mode=True),
                in_memory=lambda: [row.entry for row in self.table.rows(Divided)],
                load=lambda found: Divided(found, divisions.reason_in(found.blobs)),  # type: ignore[arg-type,return-value]
            )
            if divided := search.find():
                self.table.add(call.signature, divided)
                raise InParts(divided)
        return None

    def _divide(self, call: Call, model: str, error: ModelFault | Disagreement) -> Divided:
        """A fault holds for every size. A disagreement may be that of one."""
        is_fault = isinstance(error, ModelFault)
        key = replace(call.request.key, machine=build_target(call.request.key))
        key = divisions.covering(key, getattr(error, "conditions", ()), any_size=is_fault)
        reason = str(error).partition(EVIDENCE_NOTE)[0]  # Entries get published.
        blobs = divisions.blobs_for(reason, call.fingerprint.structure)
        entry = Found(Manifest.create(key, blobs, model=model, build_seconds=0), blobs)
        logger.info("serving %s in parts: %s", call.request.key.model.component, error)
        self.table.add(call.signature, divided := Divided(entry, str(error)))
        if self.options.on_miss in ("compile", "background"):
            with contextlib.suppress(*() if self.options.ahead_of_time else (StoreError,)):
                self.caches.store.publish(*entry)
            if self.caches.write_back:
                self.caches.write_back.send(entry)
        return divided

    def _lookup(self, call: Call, model: str, load: Callable[[Found], Loaded]) -> Lookup[Loaded]:
        options, exact = self.options, self.options.ahead_of_time
        only_dynamic = exact and bool(options.dynamic)
        folders = call.request.folders(only_dynamic=only_dynamic, only_own_mode=exact)
        if call.signature in self.builder.needing_exact:
            dynamic = call.request.folders(only_dynamic=True)
            folders = [f for f in call.request.folders(only_own_mode=exact) if f not in dynamic]
        return Lookup(
            self.caches,
            call.request,
            folders,
            model,
            call.fingerprint.structure,
            share_revisions=options.share_revisions,
            must_store=options.ahead_of_time,
            in_memory=lambda: [row.entry for row in self.table.rows(Ready)],
            load=load,
            warn_once=self.reporter.warn_once,
            gaps=self.builder.sizes(call).gaps,
        )

    def _load(self, signature: Signature, started: float, found: Found) -> Ready:
        manifest, device = found.manifest, signature[1]
        with self.table.lock():
            # Revisions share a runner. Two graphs may have one library and differ in interface.
            for row in self.table.rows(Ready):
                key = row.entry.manifest.key.with_revision(manifest.key.model.revision)
                if (key, row.runner.device) == (manifest.key, device):
                    ready = Ready(Found(manifest, row.entry.blobs), row.runner)
                    break
            else:
                ready = Ready(found, Runner(manifest.key, found.blobs, device))
                if manifest.id not in self.builder.compiled:
                    spent = time.monotonic() - started
                    saved = max(0.0, manifest.build_seconds - spent)
                    self.reporter.add(loads=1, seconds_spent=spent, seconds_saved=saved)
                    self.caches.store.count("hit", seconds=saved)
            self.table.add(signature, ready)
        return ready

    def _count(self, miss: WarmpipeError) -> WarmpipeError:
        reason = "no entry"
        if isinstance(miss, ArtifactMismatch):
            self.reporter.add(refusals=1)
            reason = miss.differences[0].field
        self.caches.store.count("miss", reason=reason)
        return miss

    @contextlib.contextmanager
    def _noting_refusal(self, call: Call) -> Iterator[None]:
        try:
            yield
        except Exception as raised:
            error = own_error(raised)
            if self.options.on_miss == "raise" or isinstance(
                error, StillBuilding | InParts | BadMoment
            ):
                raise
            if isinstance(error, CompileError | StoreError):
                self._setbacks.note(call.signature, error, call.steady_numbers, None)
            else:
                until = time.monotonic() + _MISS_SECONDS
                self.table.add(
                    call.signature, Missing(copy.copy(error), call.steady_numbers, until)
                )
            raise

    def _build(
        self, call: Call, lookup: Lookup[Loaded], miss: WarmpipeError | None, *, warming: bool
    ) -> Loaded:
        with contextlib.suppress(DynamicFault):
            return self.builder.now(call, lookup, miss, warming=warming)
        exact = self._lookup(call, lookup.model, lookup.load)
        return self.builder.now(call, exact, miss, warming=warming)
