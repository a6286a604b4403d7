"""Builds the graph that no cache has.

Every build traces the call, compiles the graph under the cache's lock, and publishes it. The three
kinds of build differ only in which thread does those steps, and so in whether the caller waits.
"""

import contextlib
import functools
import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import CancelledError, Future
from threading import Event
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from warmpipe.errors import CompileError, WarmpipeError
from warmpipe.graph.call import Call
from warmpipe.graph.device.machine import build_target
from warmpipe.graph.errors import BadCall, DynamicFault, ModelFault, TooManyVariants
from warmpipe.graph.results.interface import Interface
from warmpipe.keys import explain
from warmpipe.keys.encoding import canonical
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Built, Found, read_blob
from warmpipe.keys.matching import differences
from warmpipe.lookup import Loaded, Lookup
from warmpipe.serving.misses import savings
from warmpipe.serving.misses.graphs import LoadedGraphs
from warmpipe.serving.misses.outcomes import Pending, Ready, Refused
from warmpipe.serving.misses.refusals import Refusals, rule_for
from warmpipe.serving.misses.scheduler import Job, Scheduler, Task
from warmpipe.serving.misses.sizing import Sizing
from warmpipe.serving.options import AttachOptions
from warmpipe.serving.stats import Reporter, logger
from warmpipe.system import forks, signals
from warmpipe.system.toolchain import ToolFault

if TYPE_CHECKING:
    from warmpipe.graph.build import DeviceUse
    from warmpipe.graph.eager.frozen import FrozenCall

Compile = Callable[[Event | None], Built]
"""The rest of a build after its trace. It stops early once the event is set."""

# Each eager operator lets go of Python's lock, and would wait 5 ms for a tracer to give it back.
_SWITCH_SECONDS = 0.00005


class Builder:
    """One attachment's builds. Between them it holds no module and no weight."""

    def __init__(
        self,
        options: AttachOptions,
        graphs: LoadedGraphs,
        refusals: Refusals,
        sizing: Sizing,
        reporter: Reporter,
    ) -> None:
        self.scheduler = Scheduler()
        self.has_garbage = False
        self._options, self._graphs, self._refusals = options, graphs, refusals
        self._sizing, self._reporter = sizing, reporter
        self._variants: defaultdict[object, list[tuple[Key, bytes]]] = defaultdict(list)
        """By module, the key and the structure of each build that counts for `max_variants`."""
        self._not_copyable: set[object] = set()
        """The modules whose calls a copy failed to stand for."""
        self._tried: set[str] = set()
        """The graphs for which a call has had its trial."""

    def collect_garbage(self) -> None:
        """Tracing and comparing leave reference cycles that hold every weight."""
        if self.has_garbage:
            self.has_garbage = False
            gc.collect()

    def changes_readings(self, call: Call, lookup: Lookup[Any]) -> bool:
        """Runs the call once in eager code, and returns whether a cached graph may fit after all.

        A package may fill a table on first use, and the graph's build saw the filled table.
        """
        if not call.fingerprint.readings or lookup.near_misses <= self._tried:
            return False
        self._tried |= lookup.near_misses
        self.has_garbage = True
        return bool(forks.imported("warmpipe.graph.tracing.trial").changes_readings(call))

    def require_buildable(self, call: Call) -> None:
        """Raises if this build has failed before, or the module has had too many."""
        self._refusals.require_no_failed_build(call)
        if len(variants := self._variants[call.lineage]) >= (most := self._options.max_variants):
            (key, old), new = variants[-1], call.fingerprint.structure
            found = explain.with_structure(differences(key, call.request), old, new)
            raise TooManyVariants(
                f"it has had {most} graphs built, and this keeps changing:\n"
                f"{explain.table(found)}\n"
                "Keep it steady, use dynamic=True for sizes, or raise max_variants"
            )

    def blocking(self, job: Job, call: Call, lookup: Lookup[Loaded]) -> Loaded | Refused:
        """Builds in this thread. It locks first, so that waiters load the holder's graph."""

        def build() -> Built:
            return self._trace_here(job, call, "build alone")(None)

        outcome: Loaded | Refused = self.scheduler.run(job, self._work(job, lookup, build, None))
        return outcome

    def parallel(
        self, job: Job, call: Call, lookup: Lookup[Ready], scheduler: Scheduler
    ) -> Ready | Pending | Refused:
        """A new thread takes the lock, this one traces, and the new one compiles."""
        if not scheduler.add(job, call):
            return Pending()
        has_lock, traced, stop = Future[None](), Future[Compile](), scheduler.cancelled

        def build() -> Built:
            has_lock.set_result(None)
            try:
                return traced.result()(stop)
            finally:
                self.has_garbage = True

        try:
            scheduler.start(job, self._work(job, lookup, build, stop))
            futures.wait([has_lock, job.future], return_when=futures.FIRST_COMPLETED)
            if not has_lock.done():
                return job.future.result() or Pending()
            traced.set_result(self._trace_here(job, call, "build alone"))
        finally:
            traced.cancel()
            if not job.future.running():
                scheduler.end(job)
        return Pending()

    def background(
        self, job: Job, call: Call, lookup: Lookup[Ready], *, is_offloaded: bool, is_divisible: bool
    ) -> Pending:
        """A new thread does it all, after this call. If no copy will do, this one traces."""
        scheduler, kind = self.scheduler, call.request.key.model.component
        if not scheduler.add(job, call, self._options.max_variants):
            return Pending()
        job.in_child = lambda: self._work(job, lookup, _cancel, scheduler.cancelled)()
        frozen: FrozenCall | None = None
        traced: Compile | None = None

        def build() -> Ready:
            nonlocal frozen
            compile_graph, frozen = traced or self._trace_copy(job, frozen), None
            stop = scheduler.cancelled
            return lookup.build(lambda: compile_graph(stop), cancelled=stop)

        def work() -> None:
            leftovers = frozen and frozen.leftovers
            outcome = self._attempt(job, lookup, build, scheduler.cancelled)
            if not (isinstance(outcome, Ready) and leftovers) or leftovers.remain():
                self.has_garbage = True
            if isinstance(outcome, Refused):
                # The next call tries an exact graph, or the parts, or has eager code's own error.
                goes_on = isinstance(outcome.reason, DynamicFault | BadCall)
                if not (goes_on or (is_divisible and rule_for(outcome.reason).try_parts)):
                    self._reporter.warn_eager(kind, outcome.reason)

        try:
            # A copy would keep weights on a GPU that offloading is meant to free.
            if is_offloaded or not (frozen := self._freeze(job, call)):
                traced = self._trace_here(job, call, "offloading" if is_offloaded else "requests")
        except BaseException:
            scheduler.end(job)
            raise
        # It starts after the eager call, so that it notices if that changes any shared state.
        scheduler.start_after_call(job, work)
        return Pending()

    def _work(
        self, job: Job, lookup: Lookup[Loaded], build: Callable[[], Built], stop: Event | None
    ) -> Task:
        """The work of calling `build` under the lock, unless its holder has built the graph."""

        def build_or_tell_waiters() -> Built:
            try:
                return build()
            except WarmpipeError as error:
                if not (stop and stop.is_set()):  # A thread that gets the lock next must know.
                    self._refusals.remember_build(job, lookup.request.key, error)
                raise

        wait = self._options.wait_for_others
        locked = functools.partial(lookup.build, build_or_tell_waiters, wait=wait, cancelled=stop)
        return functools.partial(self._attempt, job, lookup, locked, stop)

    def _attempt(
        self, job: Job, lookup: Lookup[Loaded], build: Callable[[], Loaded], stop: Event | None
    ) -> Loaded | Refused | None:
        """Turns a build's failure into a remembered refusal. `None` means that it was cancelled."""
        try:
            return build()
        except Exception as error:
            if isinstance(error, CancelledError) or (stop and stop.is_set()):
                return None
            self.has_garbage |= job.key is not None
            return self._refusals.remember_build(job, lookup.request.key, error)

    def _freeze(self, job: Job, call: Call) -> "FrozenCall | None":
        if call.fingerprint.shares_state or call.lineage in self._not_copyable:
            return None
        with signals.deferred(), _naming_the_miss(job):
            _start_compiler(job, call)
            frozen: FrozenCall = forks.imported("warmpipe.graph.eager.frozen").FrozenCall(call)
        return frozen

    def _trace_copy(self, job: Job, frozen: "FrozenCall | None") -> Compile:
        """Traces a frozen call beside the requests. One such trace runs at a time."""
        from warmpipe.graph.eager.frozen import NotTheSame

        assert frozen is not None
        stopping = signals.ended_by(self.scheduler.cancelled, CancelledError())
        with forks.postponed(), stopping, _switching_threads_quickly():
            signals.deliver()
            try:
                with frozen.thawed() as call:
                    if self.scheduler.is_building(call, besides=job):
                        raise CancelledError  # An earlier trace has made this one needless.
                    return self._trace(job, call, "requests", frozen)
            except NotTheSame:
                self._not_copyable.add(frozen.lineage)
                raise CancelledError from None

    def _trace_here(self, job: Job, call: Call, device_use: "DeviceUse") -> Compile:
        self.has_garbage = True
        with signals.deferred(), forks.postponed():
            return self._trace(job, call, device_use, None)

    def _trace(
        self, job: Job, call: Call, device_use: "DeviceUse", frozen: "FrozenCall | None"
    ) -> Compile:
        from warmpipe.graph.build import GraphBuild  # A hit needs none of the tracer.

        self.require_buildable(call)  # Whoever held the lock before may have failed.
        key, structure = call.request.key, call.fingerprint.structure
        kind, variants = key.model.component, self._variants[call.lineage]
        wanted = self._sizing.wanted(call)

        @contextlib.contextmanager
        def learning() -> Iterator[None]:
            try:
                yield
            except BaseException as error:
                if not (isinstance(error, WarmpipeError) and rule_for(error).shared):
                    variants.remove(variant)  # Only a failure that would come again counts.
                if isinstance(error, ModelFault):
                    self._refusals.remember_fault(key, error)  # Before the lock is released.
                if isinstance(error, DynamicFault):
                    self._reporter.warn_once(f"{kind} gets an exact graph, and {error}")
                self._sizing.learn(wanted, error)
                raise

        logger.info("tracing %s", kind)
        variants.append(variant := (key, structure))
        unchanged = frozen.unchanged if frozen else contextlib.nullcontext
        with _naming_the_miss(job), learning(), unchanged():
            can_compile = _start_compiler(job, call)
            build = GraphBuild(
                call, dynamic=wanted.dynamic, needed=wanted.needed, device_use=device_use
            )
        job.key, idle = build.key(), frozen.off_the_gpu if frozen else contextlib.nullcontext

        def candidates(program: str) -> Iterator[Found]:
            yield from job.libraries.of(program)
            if can_compile:  # None of them would do.
                if job.warning:
                    self._reporter.warn_once(job.warning)
                logger.info("compiling %s", kind)

        def compile_graph(cancelled: Event | None) -> Built:
            with _naming_the_miss(job), learning():
                built = build.finish(cancelled, idle, candidates)
            if not self._options.has_real_weights:
                interface = read_blob(built.blobs["interface"], Interface)
                marked = canonical(replace(interface, built_without_weights=True))
                built = built._replace(blobs={**built.blobs, "interface": marked})
            variants[variants.index(variant)] = built.key, structure
            self._count(built)
            return built

        return compile_graph

    def _count(self, built: Built) -> None:
        """A graph with a reused library counts as a load too, once it is loaded."""
        kind, entry_id = built.key.model.component, built.key.id
        if built.is_reused:
            logger.info("reused a library for %s, as %s", kind, entry_id[:8])
            self._graphs.reused_here.add(entry_id)
            self._reporter.add(reuses=1)
            return
        logger.info("compiled %s as %s in %.0f s", kind, entry_id[:8], built.seconds)
        self._graphs.built_here.add(entry_id)
        savings.note_build(built.key)
        self._reporter.add(compiles=1, seconds_spent=built.seconds)


def _start_compiler(job: Job, call: Call) -> bool:
    """Starts it, so that it imports torch while we trace. Returns whether there is one.

    Without one it raises, unless the trace may find a library to reuse.
    """
    client = forks.imported("warmpipe.graph.compiler.client")
    try:
        client.prepare(build_target(call.request.key), str(call.device))
    except ToolFault:
        if not job.libraries.exist():
            raise
        return False
    return True


@contextlib.contextmanager
def _naming_the_miss(job: Job) -> Iterator[None]:
    """A node often lacks a compiler on purpose. Its real trouble is then that it has missed."""
    try:
        yield
    except ToolFault as error:
        if job.miss is None:
            raise
        raise CompileError(f"{job.miss}\nThis machine can't build it: {error}") from None


@contextlib.contextmanager
def _switching_threads_quickly() -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, _SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def _cancel() -> Built:
    """A forked child only takes the graph that its parent builds. If none comes, it gives up."""
    raise CancelledError
