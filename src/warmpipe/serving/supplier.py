"""Gets the graph that the table lacks: from a cache, or as `on_miss` says."""

import contextlib
import copy
import dataclasses
import functools
import gc
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from warmpipe.errors import ArtifactMismatch, CacheMiss, CompileError, StoreError, WarmpipeError
from warmpipe.graph.agreement import EVIDENCE_NOTE
from warmpipe.graph.call import Call, Signature
from warmpipe.graph.faults import (
    BadMoment,
    Disagreement,
    DynamicFault,
    ModelFault,
    RangeNotCovered,
    summary,
)
from warmpipe.graph.machine import build_target
from warmpipe.graph.runner import Runner
from warmpipe.keys import divisions, explain
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Built, Found, Manifest
from warmpipe.keys.matching import differences
from warmpipe.lookup import Caches, Loaded, Lookup
from warmpipe.remote import ReadThrough
from warmpipe.serving.background import Background
from warmpipe.serving.graphs import Building, Divided, Failed, GraphTable, Missing, Ready
from warmpipe.serving.options import AttachOptions
from warmpipe.serving.reporting import Reporter, logger
from warmpipe.serving.setbacks import Setbacks
from warmpipe.serving.sizing import Sizing, Wanted
from warmpipe.system import forks, signals

_MISS_SECONDS = 30
_ADVICE = {
    "compile": "Compiling a graph that fits.",
    "background": "Running eagerly while a graph that fits is compiled.",
}


class StillBuilding(CacheMiss):
    """The graph is being built in the background."""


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
        self.background = Background()
        self.sizing = Sizing(options)
        self.compiled: set[str] = set()
        """The ids of the entries that were built here."""
        self._setbacks = Setbacks(self.table, caches.store, options)
        self.has_garbage = False
        self._needing_exact: set[Signature] = set()

    def find_or_build(
        self, call: Call, model: str, *, warming: bool, is_divisible: Callable[[], bool]
    ) -> Ready:
        """Gets the call's graph, or raises why there is none. `warming` ignores past refusals.

        Where the module is at fault and can be served in parts, the cache is told.
        """
        if divided := self.table.entry_for(call, Divided):
            raise InParts(divided)
        try:
            return self._get(call, model, warming, is_divisible)
        except (ModelFault, Disagreement) as error:
            if not is_divisible():
                raise
            divided = self._divide(call, model, error)
        raise InParts(divided)

    def find_only(self, call: Call, model: str) -> Ready | None:
        """The call's graph, if a cache has it. A miss is not told, and stands for a while."""
        if (ready := self.table.ready_for(call)) or self.table.refusal_for(call):
            return ready
        load = functools.partial(self._load, call.signature, time.monotonic())
        if not (ready := self._lookup(call, model, load).find()):
            until = time.monotonic() + _MISS_SECONDS
            self.table.add(call.signature, Missing(CacheMiss(), call.steady_numbers, until))
        return ready

    def collect_garbage(self) -> None:
        """What tracing and checking leave holds every weight."""
        if self.has_garbage:
            self.has_garbage = False
            gc.collect()

    def _get(
        self, call: Call, model: str, warming: bool, is_divisible: Callable[[], bool]
    ) -> Ready:
        if not warming and (refusal := self.table.refusal_for(call)):
            raise refusal
        policy = self.options.on_miss
        policy = "compile" if warming and policy == "background" else policy
        if policy == "background":
            self.background.resume()
            self._refuse_second_build(call)
        load = functools.partial(self._load, call.signature, time.monotonic())
        lookup = self._lookup(call, model, load)
        with self._noting_refusal(call):
            if ready := self._find(call, lookup, is_divisible):
                return ready
            miss = self._count(lookup.explain_miss(_ADVICE.get(policy, explain.BUILD_ADVICE)))
            if policy == "compile":
                return self._build(call, lookup, miss, warming=warming)
            if policy == "background":
                raise self._build_in_background(call, lookup, miss)
            self._setbacks.refuse_known(call.request, warming=True)
            raise miss

    def entry_for(self, call: Call, model: str) -> Manifest:
        """Finds or builds the call's entry, and loads nothing."""
        lookup = self._lookup(call, model, lambda found: found.manifest)
        try:
            return lookup.find() or self._build(call, lookup, None, warming=True)
        finally:
            self.collect_garbage()

    def pass_over(self, graph: Ready, call: Call, error: Disagreement) -> None:
        """Has only exact graphs serve a size at which a dynamic one is wrong."""
        self._needing_exact.add(call.signature)
        self.table.remove(call.signature, graph)
        manifest = graph.entry.manifest
        message = f"graph {manifest.id[:8]} is not used for {manifest.key.model.component}"
        self.reporter.warn_once(manifest.id, f"{message} at this size: {error}")

    def close(self) -> None:
        self.background.cancelled.set()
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
        key = replace(call.request.key, machine=build_target(call.request.key.machine))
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

    def _sizes(self, call: Call) -> Wanted:
        return self.sizing.wanted(call.request, exact=call.signature in self._needing_exact)

    def _lookup(self, call: Call, model: str, load: Callable[[Found], Loaded]) -> Lookup[Loaded]:
        options, exact = self.options, self.options.ahead_of_time
        only_dynamic = exact and bool(options.dynamic)
        folders = call.request.folders(only_dynamic=only_dynamic, only_own_mode=exact)
        if call.signature in self._needing_exact:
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
            gaps=self._sizes(call).gaps,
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
                if manifest.id not in self.compiled:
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
        """Builds now. It traces only once it has the lock: most that wait find the graph built."""
        self._setbacks.require_buildable(call, warming=warming)

        def build() -> Built:
            self._setbacks.refuse_known(call.request, warming=warming)  # The last holder's.
            with signals.deferred(), forks.postponed():
                _, finish = self._trace(call, miss)
            return finish(None)

        with contextlib.suppress(DynamicFault):
            return lookup.build(build, wait=self.options.wait_for_others)
        exact = self._lookup(call, lookup.model, lookup.load)
        return exact.build(build, wait=self.options.wait_for_others)

    def _build_in_background(
        self, call: Call, lookup: Lookup[Ready], miss: WarmpipeError
    ) -> StillBuilding:
        """Traces now, while the module is as it was called, and leaves the rest to a thread."""
        signature, numbers, row = call.signature, call.steady_numbers, Building()
        kind, background = call.request.key.model.component, self.background

        def work() -> None:
            stop = background.cancelled
            try:
                lookup.build(lambda: finish(stop), cancelled=stop)
            except DynamicFault:
                pass  # The next call builds an exact graph.
            except RangeNotCovered as gap:
                self.reporter.warn_eager(kind, gap)  # The next call builds a narrower one.
            except Exception as raised:
                error = own_error(raised)
                # Weights edited in place since the trace would explain a disagreement.
                if isinstance(error, Disagreement) and not self.table.rows(Failed, signature):
                    self.table.add(signature, Failed(copy.copy(error), numbers, key, until=0))
                elif not stop.is_set():
                    self.reporter.warn_eager(kind, error)
                    self._setbacks.note(signature, error, numbers, key)
            finally:
                self.table.remove(signature, row)
                self.has_garbage = True

        def await_parent() -> None:
            """Takes the graph once the lock is free. Without one, the next call builds it."""
            with contextlib.suppress(Exception):
                lookup.build(_leave_unbuilt, cancelled=background.cancelled)
            self.table.remove(signature, row)

        try:
            with self.table.lock():
                self._refuse_second_build(call)
                self.table.add(signature, row)
            self._setbacks.require_buildable(call, warming=False)
            with signals.deferred(), forks.postponed():
                key, finish = self._trace(call, miss)
                background.start(work, await_parent)
                row.key = key
        finally:
            if row.key is None:
                self.table.remove(signature, row)
        return StillBuilding(f"{kind} is being compiled")

    def _refuse_second_build(self, call: Call) -> None:
        """Raises `StillBuilding` if a build is under way that may serve the call."""
        tracing = any(row.key is None for row in self.table.rows(Building, call.signature))
        keys = (row.key for row in self.table.rows(Building))
        if tracing or any(key and not differences(key, call.request) for key in keys):
            raise StillBuilding(f"{call.request.key.model.component} is being compiled")

    def _trace(
        self, call: Call, miss: WarmpipeError | None
    ) -> tuple[Key, Callable[[threading.Event | None], Built]]:
        """Traces a call. Returns the graph's key so far, and the function that compiles it."""
        from warmpipe.graph.build import GraphBuild  # A hit needs none of the tracer.

        wanted, structure = call.request.key, call.fingerprint.structure
        kind, traced = wanted.model.component, self._setbacks.variants(call)
        remembering = functools.partial(
            self._setbacks.remembering, call.signature, wanted, structure, traced
        )
        sizes, signature = self._sizes(call), call.signature
        logger.info("tracing %s", kind)
        self.has_garbage = True
        with remembering(), self.sizing.learning(sizes):
            build = GraphBuild(call, dynamic=sizes.dynamic, needed=sizes.needed)
        traced.append(variant := (wanted, structure))
        if isinstance(miss, ArtifactMismatch) and not self._is_sibling(wanted):
            self.reporter.warn_once(str(miss), str(miss))

        def finish(cancelled: threading.Event | None) -> Built:
            logger.info("compiling %s", kind)
            try:
                with remembering(), self.sizing.learning(sizes):
                    built = build.finish(cancelled)
            except DynamicFault as fault:
                self._needing_exact.add(signature)
                self.reporter.warn_once(str(fault), f"{kind} gets an exact graph, and {fault}")
                raise
            finally:
                traced.remove(variant)
            traced.append((built.key, structure))
            logger.info("compiled %s as %s in %.0f s", kind, built.key.id[:8], built.seconds)
            self.compiled.add(built.key.id)
            self.reporter.add(compiles=1, seconds_spent=built.seconds)
            return built

        return build.key(), finish

    def _is_sibling(self, key: Key) -> bool:
        """Whether it is one of several parts of a class, which differ as a matter of course."""
        rows: list[Ready | Divided] = [*self.table.rows(Ready), *self.table.rows(Divided)]
        classes = {row.entry.manifest.key.module.class_name for row in rows}
        return key.module.class_name in classes and not self.sizing.is_whole(key)


def own_error(error: Exception) -> WarmpipeError:
    """Any error of ours or of torch's as a reason to run eagerly. An interruption is raised."""
    signals.raise_interruption(error)
    if isinstance(error, WarmpipeError):
        return error
    wrapped = CompileError(f"warmpipe failed on it: {summary(error)}")
    wrapped.__cause__ = error
    return wrapped


def _leave_unbuilt() -> Built:
    raise StillBuilding
