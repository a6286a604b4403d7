"""Builds the graph that no cache has: at once, beside a rehearsal, or behind the requests."""

import contextlib
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING

from warmpipe.errors import ArtifactMismatch, CacheMiss, CompileError, WarmpipeError
from warmpipe.graph.call import Call, Signature
from warmpipe.graph.device import gpu_memory
from warmpipe.graph.device.machine import build_target
from warmpipe.graph.errors import (
    BadCall,
    BadMoment,
    DynamicFault,
    ModelFault,
    OutOfMemory,
    summary,
)
from warmpipe.keys.key import Key, Request
from warmpipe.keys.manifest import Built
from warmpipe.keys.matching import differences
from warmpipe.lookup import Loaded, Lookup
from warmpipe.serving.crew import Crew
from warmpipe.serving.misses.graphs import Building, Divided, GraphTable, Ready
from warmpipe.serving.misses.refusals import Setbacks
from warmpipe.serving.misses.sizing import Sizing, Wanted
from warmpipe.serving.options import AttachOptions
from warmpipe.serving.scheduler import Background
from warmpipe.serving.stats import Reporter, logger
from warmpipe.system import forks, signals

if TYPE_CHECKING:
    from warmpipe.graph.build import Company
    from warmpipe.graph.eager.frozen import FrozenCall

Finish = Callable[[threading.Event | None], Built]

# Each eager operator lets go of Python's lock, and would wait 5 ms for a tracer to give it back.
_SWITCH_SECONDS = 0.00005


class StillBuilding(CacheMiss):
    """The graph is being built in another thread."""


class GraphBuilder:
    """One attachment's builds. Between them it holds no module and no weight."""

    def __init__(
        self,
        table: GraphTable,
        options: AttachOptions,
        setbacks: Setbacks,
        sizing: Sizing,
        reporter: Reporter,
    ) -> None:
        self.background = Background()
        self.compiled: set[str] = set()
        """The ids of the entries that were built here."""
        self.needing_exact: set[Signature] = set()
        self.has_garbage = False
        self._table, self._options, self._setbacks = table, options, setbacks
        self._sizing, self._reporter = sizing, reporter
        self._tried: set[Signature] = set()
        self._traced_by_caller: set[object] = set()
        """The lineages of the modules whose frozen calls did not keep."""

    def collect_garbage(self) -> None:
        """What tracing and checking leave holds every weight."""
        if self.has_garbage:
            self.has_garbage = False
            gc.collect()

    def has_settled(self, call: Call) -> bool:
        """Whether a graph may fit after an eager trial. Each signature gets one."""
        if not call.fingerprint.readings or call.signature in self._tried:
            return False
        self._tried.add(call.signature)
        self.has_garbage = True
        return bool(forks.imported("warmpipe.graph.tracing.trial").settles(call))

    def sizes(self, call: Call) -> Wanted:
        return self._sizing.wanted(call.request, exact=call.signature in self.needing_exact)

    def now(
        self, call: Call, lookup: Lookup[Loaded], miss: WarmpipeError | None, *, warming: bool
    ) -> Loaded:
        """It traces only once it has the lock: most that wait find the graph built."""
        self._setbacks.require_buildable(call, warming=warming)

        def build() -> Built:
            self._setbacks.refuse_known(call.request, warming=warming)  # The last holder's.
            key, finish = self._trace_here(call, miss)
            if not key.call.dynamic:  # An exact build is done with the module's copy by now.
                self.collect_garbage()  # While the compiler starts.
            try:
                return finish(None)
            except BaseException:
                self.has_garbage = True
                raise

        return lookup.build(build, wait=self._options.wait_for_others)

    def with_crew(
        self, call: Call, lookup: Lookup[Ready], miss: WarmpipeError, crew: Crew
    ) -> Ready:
        """Traces here once a thread of the crew has the lock, and raises `StillBuilding`."""
        self._setbacks.require_buildable(call, warming=True)
        signature, request, row = call.signature, call.request, Building()
        turn: Future[Ready | None] = Future()
        traced: Future[Finish] = Future()

        def build() -> Built:
            self._setbacks.refuse_known(request, warming=True)
            turn.set_result(None)
            return traced.result()(crew.cancelled)

        def work() -> None:
            try:
                wait = self._options.wait_for_others
                found = lookup.build(build, wait=wait, cancelled=crew.cancelled)
                if not turn.done():
                    turn.set_result(found)
            except Exception as error:
                if not turn.done():
                    turn.set_exception(error)
            finally:
                self._table.remove(signature, row)
                self.has_garbage = True

        try:
            crew.start(signature, work)
            if ready := turn.result():
                return ready
            row.key, finish = self._trace_here(call, miss)
            self._table.add(signature, row)
            traced.set_result(finish)
        finally:
            traced.cancel()
        raise _still_building(request)

    def in_background(
        self,
        call: Call,
        lookup: Lookup[Ready],
        miss: WarmpipeError,
        *,
        may_freeze: bool,
        is_divisible: Callable[[], bool],
    ) -> StillBuilding:
        """Leaves the build to a thread. The trace too, if the call can be frozen as it is."""
        signature, numbers, row = call.signature, call.steady_numbers, Building()
        request, stop = call.request, self.background.cancelled
        frozen: FrozenCall | None = None
        finish: Finish | None = None

        def build() -> None:
            nonlocal frozen
            rest, frozen = finish or self._trace_frozen(frozen, miss, row, stop), None
            lookup.build(lambda: rest(stop), cancelled=stop)

        def work() -> None:
            leftovers, is_clean = frozen and frozen.leftovers, False
            try:
                build()
                is_clean = bool(leftovers and not leftovers.remain())
            except (DynamicFault, BadCall, StillBuilding):
                pass  # The next call builds what is needed then.
            except Exception as raised:
                error = own_error(raised)
                if not stop.is_set():
                    if not (isinstance(error, ModelFault) and is_divisible()):
                        self._reporter.warn_eager(request.key.model.component, error)
                    if not isinstance(error, BadMoment):
                        self._setbacks.note(signature, error, numbers, row.key)
            finally:
                self._table.remove(signature, row)
                if not is_clean:
                    self.has_garbage = True

        def await_parent() -> None:
            """Takes the graph once the lock is free. Without one, the next call builds it."""
            with contextlib.suppress(Exception):
                lookup.build(_leave_unbuilt, cancelled=self.background.cancelled)
            self._table.remove(signature, row)

        try:
            with self._table.lock():
                self.refuse_second_build(call)
                self._table.add(signature, row)
            self._setbacks.require_buildable(call, warming=False)
            if may_freeze and (frozen := self._freeze(call)):
                # If the call changes what the copy shares, such as a class, its key then shows it.
                self.background.start_after_call(work, await_parent)
            else:
                with forks.postponed():
                    company: Company = "requests" if may_freeze else "offloading"
                    row.key, finish = self._trace_here(call, miss, company)
                    self.background.start(work, await_parent)
        except BaseException:
            self._table.remove(signature, row)
            raise
        return _still_building(request)

    def refuse_second_build(self, call: Call, own: Building | None = None) -> None:
        """Raises `StillBuilding` if a build is under way that may serve the call."""
        rows = [row for row in self._table.rows(Building) if row is not own]
        untraced = [row for row in rows if row.key is None]
        if (
            any(row in untraced for row in self._table.rows(Building, call.signature))
            or (own is None and len(untraced) >= self._options.max_variants)
            or any(row.key and not differences(row.key, call.request) for row in rows)
        ):
            raise _still_building(call.request)

    def _freeze(self, call: Call) -> "FrozenCall | None":
        if call.fingerprint.shares_state or call.lineage in self._traced_by_caller:
            return None
        with signals.deferred():
            client = forks.imported("warmpipe.graph.compiler.client")
            client.prepare(build_target(call.request.key), str(call.device))
            frozen: FrozenCall = forks.imported("warmpipe.graph.eager.frozen").FrozenCall(call)
        return frozen

    def _trace_frozen(
        self, frozen: "FrozenCall | None", miss: WarmpipeError, row: Building, stop: threading.Event
    ) -> Finish:
        """One such trace runs at a time. An earlier one may have made this one needless."""
        from warmpipe.graph.eager.frozen import NotTheSame

        assert frozen is not None
        cancelled = CompileError("the build was cancelled")
        with forks.postponed(), signals.ended_by(stop, cancelled), _giving_way():
            signals.deliver()
            try:
                with frozen.thawed() as call:
                    self.refuse_second_build(call, own=row)
                    self._setbacks.require_buildable(call, warming=False)
                    key, finish = self._trace(call, miss, "requests", frozen)
            except NotTheSame:
                self._traced_by_caller.add(frozen.lineage)
                raise StillBuilding from None
            row.key = key
        return finish

    def _trace_here(
        self, call: Call, miss: WarmpipeError | None, company: "Company" = "none"
    ) -> tuple[Key, Finish]:
        self.has_garbage = True
        with signals.deferred(), forks.postponed():
            return self._trace(call, miss, company, None)

    def _trace(
        self,
        call: Call,
        miss: WarmpipeError | None,
        company: "Company",
        frozen: "FrozenCall | None",
    ) -> tuple[Key, Finish]:
        """Traces a call. Returns the graph's key so far, and the function that compiles it."""
        from warmpipe.graph.build import GraphBuild  # A hit needs none of the tracer.

        wanted, structure = call.request.key, call.fingerprint.structure
        kind, traced = wanted.model.component, self._setbacks.variants(call)
        remembering = functools.partial(
            self._setbacks.remembering, call.signature, wanted, structure, traced
        )
        sizes, signature = self.sizes(call), call.signature
        unchanged = frozen.unchanged if frozen else contextlib.nullcontext
        idle = frozen.off_the_gpu if frozen else contextlib.nullcontext
        logger.info("tracing %s", kind)
        with remembering(), self._sizing.learning(sizes), unchanged():
            build = GraphBuild(call, dynamic=sizes.dynamic, needed=sizes.needed, company=company)
        traced.append(variant := (wanted, structure))
        if isinstance(miss, ArtifactMismatch) and not self._is_sibling(wanted):
            self._reporter.warn_once(str(miss), str(miss))

        def finish(cancelled: threading.Event | None) -> Built:
            logger.info("compiling %s", kind)
            try:
                with remembering(), self._sizing.learning(sizes):
                    built = build.finish(cancelled, idle)
            except DynamicFault as fault:
                self.needing_exact.add(signature)
                self._reporter.warn_once(str(fault), f"{kind} gets an exact graph, and {fault}")
                raise
            finally:
                traced.remove(variant)
            traced.append((built.key, structure))
            logger.info("compiled %s as %s in %.0f s", kind, built.key.id[:8], built.seconds)
            self.compiled.add(built.key.id)
            self._reporter.add(compiles=1, seconds_spent=built.seconds)
            return built

        return build.key(), finish

    def _is_sibling(self, key: Key) -> bool:
        """Whether it is one of several parts of a class, which differ as a matter of course."""
        rows: list[Ready | Divided] = [*self._table.rows(Ready), *self._table.rows(Divided)]
        classes = {row.entry.manifest.key.module.class_name for row in rows}
        return key.module.class_name in classes and not self._sizing.is_whole(key)


def own_error(error: Exception) -> WarmpipeError:
    """Any error of ours or of torch's as a reason to run eagerly. An interruption is raised."""
    signals.raise_interruption(error)
    if isinstance(error, WarmpipeError):
        return error
    if gpu_memory.is_lacking(error):
        return OutOfMemory.of("checking its graph")
    wrapped = CompileError(f"warmpipe failed on it: {summary(error)}")
    wrapped.__cause__ = error
    return wrapped


@contextlib.contextmanager
def _giving_way() -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, _SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def _still_building(request: Request) -> StillBuilding:
    return StillBuilding(f"{request.key.model.component} is being compiled")


def _leave_unbuilt() -> Built:
    raise StillBuilding
