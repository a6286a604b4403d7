"""Gets the graph that the table lacks: from a cache, or as `on_miss` says."""

import contextlib
import copy
import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from warmpipe.errors import ArtifactMismatch, CacheMiss, CompileError, StoreError, WarmpipeError
from warmpipe.graph.call import Call, Signature
from warmpipe.graph.faults import Disagreement, ModelFault, TooManyVariants
from warmpipe.graph.runner import Runner
from warmpipe.keys import explain
from warmpipe.keys.key import Key, Request
from warmpipe.keys.manifest import Built, Failure, Found, Manifest
from warmpipe.keys.matching import differences
from warmpipe.lookup import Caches, Loaded, Lookup
from warmpipe.serving.background import Background
from warmpipe.serving.graphs import Building, Failed, GraphTable, Missing, Ready
from warmpipe.serving.options import AttachOptions
from warmpipe.serving.reporting import Reporter, logger

_MISS_SECONDS = 30
_ADVICE = {
    "compile": "Compiling a graph that fits.",
    "background": "Running eagerly while a graph that fits is compiled.",
}


class StillBuilding(CacheMiss):
    """The graph is being built in the background."""


class GraphSupplier:
    """Fills one attachment's table. It holds no module and no weight."""

    def __init__(self, caches: Caches, options: AttachOptions) -> None:
        self.caches = caches
        self.options = options
        self.table = GraphTable()
        self.reporter = Reporter()
        self.background = Background()
        self.compiled: set[str] = set()
        """The ids of the entries that were built here."""
        self._traced: defaultdict[str, list[tuple[Key, bytes]]] = defaultdict(list)
        """For `max_variants`: the key and structure of each component's builds."""

    def find_or_build(self, call: Call, model: str, *, warming: bool) -> Ready:
        """Gets the call's graph, or raises why there is none. `warming` ignores past refusals."""
        if not warming and (refusal := self.table.refusal_for(call)):
            raise refusal
        policy = self.options.on_miss
        policy = "compile" if warming and policy == "background" else policy
        if policy == "background":
            self._refuse_second_build(call)
        load = functools.partial(self._load, call.signature, time.monotonic())
        lookup = self._lookup(call, model, load)
        with self._noting_refusal(call):
            if ready := lookup.find():
                return ready
            miss = self._count(lookup.explain_miss(_ADVICE.get(policy, explain.BUILD_ADVICE)))
            if policy == "compile":
                return self._build(call, lookup, miss, warming=warming)
            if policy == "background":
                raise self._build_in_background(call, lookup, miss)
            self._refuse_known_failure(call.request, warming=True)
            raise miss

    def entry_for(self, call: Call, model: str) -> Manifest:
        """Finds or builds the call's entry, and loads nothing."""
        lookup = self._lookup(call, model, lambda found: found.manifest)
        return lookup.find() or self._build(call, lookup, None, warming=True)

    def close(self) -> None:
        self.background.cancelled.set()
        self.table.clear()

    def _lookup(self, call: Call, model: str, load: Callable[[Found], Loaded]) -> Lookup[Loaded]:
        options, exact = self.options, self.options.ahead_of_time
        return Lookup(
            self.caches,
            call.request,
            call.request.folders(only_dynamic=exact and options.dynamic, only_own_mode=exact),
            model,
            call.fingerprint.structure,
            share_revisions=options.share_revisions,
            must_store=options.ahead_of_time,
            in_memory=lambda: [row.entry for row in self.table.rows(Ready)],
            load=load,
            warn_once=self.reporter.warn_once,
        )

    def _load(self, signature: Signature, started: float, found: Found) -> Ready:
        manifest, device = found.manifest, signature[1]
        with self.table.lock:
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
        except WarmpipeError as error:
            if self.options.on_miss != "raise" and not isinstance(error, StillBuilding):
                kept = copy.copy(error), call.steady_numbers  # Its traceback holds the module.
                is_lasting = isinstance(error, CompileError | StoreError)
                until = time.monotonic() + _MISS_SECONDS
                self.table.add(
                    call.signature, Failed(*kept) if is_lasting else Missing(*kept, until)
                )
            raise

    def _build(
        self, call: Call, lookup: Lookup[Loaded], miss: WarmpipeError | None, *, warming: bool
    ) -> Loaded:
        """Builds now. It traces only once it has the lock: most that wait find the graph built."""
        self._require_buildable(call, warming=warming)

        def build() -> Built:
            self._refuse_known_failure(call.request, warming=warming)  # The last holder's.
            return self._trace(call, miss)[1](None)

        return lookup.build(build, wait=self.options.wait_for_others)

    def _build_in_background(
        self, call: Call, lookup: Lookup[Ready], miss: WarmpipeError
    ) -> StillBuilding:
        """Traces now, while the module is as it was called, and leaves the rest to a thread."""
        signature, numbers, row = call.signature, call.steady_numbers, Building()
        kind, stop = call.request.key.model.component, self.background.cancelled
        with self.table.lock:
            self._refuse_second_build(call)
            self.table.add(signature, row)
        try:
            self._require_buildable(call, warming=False)
            row.key, finish = self._trace(call, miss)
        except BaseException:
            self.table.remove(signature, row)
            raise

        def work() -> None:
            try:
                lookup.build(lambda: finish(stop), cancelled=stop)
            except Exception as error:
                cause = error if isinstance(error, WarmpipeError) else CompileError(repr(error))
                failed = Failed(copy.copy(cause), numbers, row.key)
                # Weights edited in place since the trace would explain a disagreement.
                if isinstance(error, Disagreement) and not self.table.rows(Failed, signature):
                    failed.until = 0
                elif not stop.is_set():
                    self.reporter.warn_eager(kind, cause)
                self.table.add(signature, failed)
            finally:
                self.table.remove(signature, row)

        self.background.start(work)
        return StillBuilding(f"{kind} is being compiled")

    def _refuse_second_build(self, call: Call) -> None:
        """Raises `StillBuilding` if a build is under way that may serve the call."""
        tracing = any(row.key is None for row in self.table.rows(Building, call.signature))
        keys = (row.key for row in self.table.rows(Building))
        if tracing or any(key and not differences(key, call.request) for key in keys):
            raise StillBuilding(f"{call.request.key.model.component} is being compiled")

    def _require_buildable(self, call: Call, *, warming: bool) -> None:
        request, most = call.request, self.options.max_variants
        if self.options.retry and not self._failed_here(request):
            for failure in self._stored_failures(request):
                self.caches.store.forget(failure)
        self._refuse_known_failure(request, warming=warming)
        if len(traced := self._traced[request.key.model.component]) >= most:
            (key, old), new = traced[-1], call.fingerprint.structure
            found = explain.with_structure(differences(key, request), old, new)
            raise TooManyVariants(
                f"it has had {most} graphs built, and this keeps changing:\n"
                f"{explain.table(found)}\n"
                "Keep it steady, use dynamic=True for sizes, or raise max_variants"
            )

    def _refuse_known_failure(self, request: Request, *, warming: bool) -> None:
        """Raises what building would. `warming` tries again, unless the model was at fault."""
        for error in self._failed_here(request):
            if isinstance(error, ModelFault) or not warming:
                raise copy.copy(error)
        for failure in self._stored_failures(request):
            raise ModelFault(explain.printable(failure.reason), try_blocks=failure.try_blocks)

    def _failed_here(self, request: Request) -> list[WarmpipeError]:
        rows = (row for row in self.table.rows(Failed) if row.until)
        return [row.error for row in rows if row.key and not differences(row.key, request)]

    def _stored_failures(self, request: Request) -> list[Failure]:
        stored = self.caches.store.failures(request)
        return [failure for failure in stored if not differences(failure.key, request)]

    def _trace(
        self, call: Call, miss: WarmpipeError | None
    ) -> tuple[Key, Callable[[threading.Event | None], Built]]:
        """Traces a call. Returns the graph's key so far, and the function that compiles it."""
        from warmpipe.graph.build import GraphBuild  # A hit needs none of the tracer.

        wanted, structure = call.request.key, call.fingerprint.structure
        kind, traced = wanted.model.component, self._traced[wanted.model.component]
        remembering = functools.partial(self._remembering_faults, call.signature, wanted, structure)
        traced.append((wanted, structure))
        logger.info("tracing %s", kind)
        with remembering():
            build = GraphBuild(call, dynamic=self.options.dynamic)
        if isinstance(miss, ArtifactMismatch):
            self.reporter.warn_once(str(miss), str(miss))

        def finish(cancelled: threading.Event | None) -> Built:
            logger.info("compiling %s", kind)
            with remembering():
                built = build.finish(cancelled)
            logger.info("compiled %s as %s in %.0f s", kind, built.key.id[:8], built.seconds)
            traced[-1] = built.key, structure
            self.compiled.add(built.key.id)
            self.reporter.add(compiles=1, seconds_spent=built.seconds)
            return built

        return build.key(), finish

    @contextlib.contextmanager
    def _remembering_faults(
        self, signature: Signature, key: Key, structure: bytes
    ) -> Iterator[None]:
        try:
            yield
        except ModelFault as fault:
            key = replace(
                key.with_revision(""), call=replace(key.call, conditions=fault.conditions)
            )
            self._traced[key.model.component][-1] = key, structure
            self.table.add(signature, Failed(copy.copy(fault), None, key))
            self.caches.store.remember(Failure(key, str(fault), fault.try_blocks))
            raise
