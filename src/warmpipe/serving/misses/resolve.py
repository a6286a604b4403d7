"""Turns a call into an outcome: ready, in parts, pending or refused."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from msgspec.structs import replace

from warmpipe.errors import Difference, StoreError, WarmpipeError
from warmpipe.graph.call import Call
from warmpipe.graph.comparison.agreement import EVIDENCE_NOTE
from warmpipe.graph.device.machine import build_target
from warmpipe.graph.errors import Disagreement, DynamicFault, ModelFault, OutOfMemory, RunFailure
from warmpipe.graph.ranks import groups
from warmpipe.keys import explain, parts_entry, retired
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Found, Manifest, labelled
from warmpipe.lookup import Caches, Loaded, Lookup, Miss
from warmpipe.lookup.libraries import Libraries
from warmpipe.serving.misses import warmup
from warmpipe.serving.misses.builder import Builder
from warmpipe.serving.misses.graphs import LoadedGraphs
from warmpipe.serving.misses.outcomes import InParts, Outcome, Pending, Ready, Refused
from warmpipe.serving.misses.refusals import Refusals, rule_for
from warmpipe.serving.misses.scheduler import Job
from warmpipe.serving.misses.sizing import Sizing
from warmpipe.serving.misses.verify import Verifier
from warmpipe.serving.options import AttachOptions
from warmpipe.serving.stats import Reporter, logger
from warmpipe.store.contents.misses import RecentMiss
from warmpipe.system import settings

_NEXT = {"compile": "compiling a graph", "background": "running eagerly while a graph is compiled"}
_RANKS_WAIT = (
    "the other ranks wait while this one builds a graph. If that outlasts the process group's "
    "timeout, which is 10 minutes by default, NCCL ends the job. Give init_process_group a longer "
    'timeout, build ahead with `cachectl build --parallel`, or use on_miss="background"'
)


class Served(Protocol):
    """What a miss needs to know of the module that was called."""

    model_name: str

    def may_run_in_parts(self) -> bool: ...

    def is_offloaded(self) -> bool: ...


class Resolver:
    """Resolves the calls of one attachment. It holds no module and no weight."""

    def __init__(self, caches: Caches, options: AttachOptions) -> None:
        self.caches, self.options = caches, options
        self.reporter, self.sizing = Reporter(), Sizing(options)
        self.graphs = LoadedGraphs(caches.store, self.reporter, options)
        self.refusals = Refusals(caches.store, options)
        self.verifier = Verifier(
            caches.store, self.reporter, has_real_weights=options.has_real_weights
        )
        self.builder = Builder(options, self.graphs, self.refusals, self.sizing, self.reporter)
        self._records = settings.flag("RECORD", default=True)

    def resolve(self, call: Call, module: Served) -> Outcome:
        """Asks this process's memory, then the caches, and then builds if `on_miss` says so."""
        graph = self.graphs.find(call)
        outcome: Outcome | None = self.refusals.find(call, graph) or graph
        if outcome is None:
            rehearsal = warmup.current()
            scheduler = rehearsal.scheduler if rehearsal else self.builder.scheduler
            if scheduler and scheduler.is_building(call):
                return Pending()
            load = functools.partial(self.graphs.load, call.signature, time.monotonic())
            lookup = self._lookup(call, module.model_name, load)
            try:
                outcome = self._find(call, module, lookup) or self._miss(call, module, lookup)
            except Exception as error:
                outcome = self.refusals.remember(call.identity, error)
        if isinstance(outcome, Refused) and _parts_may_help(outcome, module):
            return self._divide(call, module, outcome.reason)
        return outcome

    def after_error(self, error: Exception, module: Served) -> InParts | Refused:
        """The outcome for a call that could not be described, or that its graph failed on."""
        refused = self.refusals.refuse(error)
        return InParts(refused.reason) if _parts_may_help(refused, module) else refused

    def after_failed_run(
        self, error: Exception, module: Served, call: Call, graph: Ready
    ) -> Outcome:
        """A dynamic graph that is wrong at this size gives way to an exact one."""
        manifest, outcome = graph.entry.manifest, self.after_error(error, module)
        if isinstance(outcome.reason, Disagreement) and manifest.key.call.dynamic:
            self.sizing.needing_exact.add(call.signature)
            self.graphs.remove(call.signature, graph)
            cited_id = self.caches.store.original_id(manifest)
            message = f"graph {cited_id[:8]} is not used for {manifest.key.model.component}"
            self.reporter.warn_once(f"{message} at this size: {error}", manifest.id)
            return self.resolve(call, module)
        if isinstance(outcome.reason, OutOfMemory | RunFailure):  # It would fail at every step.
            self.builder.has_garbage = True
            self.refusals.remember_failed_run(call, graph, outcome.reason)
        return outcome

    def entry_for(self, call: Call, model_name: str) -> Manifest:
        """Finds or builds the call's whole graph for `Cache.compile`, and does not load it."""
        lookup = self._lookup(call, model_name, lambda found: found.manifest)
        try:
            found = lookup.find() or (self.builder.changes_readings(call, lookup) and lookup.find())
            outcome = found or self._build_now(self._job(call), call, lookup)
        finally:
            self.builder.collect_garbage()
        if isinstance(outcome, Refused):
            raise outcome.reason from outcome.cause
        return outcome

    def close(self) -> None:
        self.builder.scheduler.cancelled.set()
        self.graphs.clear()

    def _find(self, call: Call, module: Served, lookup: Lookup[Ready]) -> Ready | InParts | None:
        """Asks the store and then the remotes, each for a graph and then for a note of parts."""
        of_parts = None
        for find in (Lookup.find_here, Lookup.find_afar):
            if graph := find(lookup):
                return graph
            if self.options.retry or not module.may_run_in_parts():
                continue
            of_parts = of_parts or self._lookup_of_parts(call, lookup)
            if in_parts := find(of_parts):
                return in_parts
        if self.builder.changes_readings(call, lookup):
            return self._find(call, module, lookup)
        return None

    def _lookup_of_parts(self, call: Call, whole: Lookup[Any]) -> Lookup[InParts]:
        request = replace(call.request, key=parts_entry.key_for(call.request.key))
        return dataclasses.replace(
            whole,
            request=request,
            folders=request.folders(only_own_mode=True),
            in_memory=self.refusals.entries,
            load=functools.partial(self._load_parts, call),
            gaps=functools.partial(self._gaps_of_parts, whole),
        )

    def _miss(self, call: Call, module: Served, lookup: Lookup[Ready]) -> Outcome:
        """Counts a miss, and starts the kind of build that the call asks for."""
        rehearsal, policy = warmup.current(), self.options.on_miss
        policy = "compile" if rehearsal and policy == "background" else policy
        miss = lookup.explain_miss(explain.BUILD_ADVICE)
        self._count_miss(call, module, miss)
        self.builder.require_buildable(call)
        if not self.options.builds:
            return self.refusals.remember(call.identity, miss.error)

        job = self._job(call)
        if not self.options.ahead_of_time:  # There a miss is expected.
            job.miss = str(miss.error).removesuffix(f"\n{explain.BUILD_ADVICE}")
        if miss.causes and not self._is_sibling(call):
            logger.debug("%s", miss.error)
            kind, causes = call.request.key.model.component, explain.in_one_line(miss.causes)
            job.warning = f"{_NEXT[policy]} for {kind}, as the nearest cached one differs: {causes}"
        is_offloaded = call.device.type != "cpu" and module.is_offloaded()
        if policy == "background":
            return self.builder.background(
                job, call, lookup, is_offloaded=is_offloaded, is_divisible=module.may_run_in_parts()
            )
        if groups.uses_nccl():
            self.reporter.warn_once(_RANKS_WAIT)
        if scheduler := rehearsal and rehearsal.scheduler:
            # Tuning needs the device to itself, and a graph that has failed gets a try alone.
            is_tuned = call.request.key.recipe.mode != "default"
            if not (is_offloaded or is_tuned or call.signature in scheduler.started):
                return self.builder.parallel(job, call, lookup, scheduler)
            scheduler.wait()
            if error := scheduler.unstored.get(call.signature):
                return self.refusals.remember(call.identity, error)
        return self._build_now(job, call, lookup)

    def _count_miss(self, call: Call, module: Served, miss: Miss) -> None:
        """Counts it for the attachment, for `cachectl stats` and for `cachectl why`."""
        self.reporter.add(refusals=bool(miss.causes))
        self.caches.store.count("miss", reason=miss.reason)
        if self.options.ahead_of_time:  # A build's misses are not those of requests.
            return
        recent = RecentMiss.now(
            model=module.model_name,
            component=call.request.key.model.component,
            inputs=explain.inputs(call.request.key.call),
            reason=miss.reason,
            nearest=miss.nearest,
            causes=miss.causes,
            is_recorded=self._records and self.sizing.is_of_pipeline(),
        )
        self.caches.store.count_miss(recent)

    def _job(self, call: Call) -> Job:
        return Job(call.identity, Libraries(self.caches, call.request.key))

    def _build_now(self, job: Job, call: Call, lookup: Lookup[Loaded]) -> Loaded | Refused:
        """If no dynamic graph comes of it, an exact one is tried."""
        outcome = self.builder.blocking(job, call, lookup)
        if isinstance(outcome, Refused) and isinstance(outcome.reason, DynamicFault):
            lookup = self._lookup(call, lookup.model, lookup.load)
            return self.builder.blocking(self._job(call), call, lookup)
        return outcome

    def _divide(self, call: Call, module: Served, reason: WarmpipeError) -> InParts:
        """Serves the module in parts, and tells the cache if it took a build to find that out."""
        if not rule_for(reason).shared:
            return InParts(reason)
        key = replace(call.request.key, machine=build_target(call.request.key))
        # A fault of the model holds for every size. A disagreement may be that of one.
        conditions = [*getattr(reason, "conditions", ())]
        key = parts_entry.covering(key, conditions, any_size=isinstance(reason, ModelFault))
        if retired.doubts(key):
            key = replace(key, call=replace(key.call, conditions=[*conditions, retired.MARK]))
        public = str(reason).partition(EVIDENCE_NOTE)[0]  # The rest names a local file.
        blobs = parts_entry.blobs_for(public, call.fingerprint.structure)
        entry = Found(Manifest.create(key, blobs, model=module.model_name, build_seconds=0), blobs)
        logger.info("serving %s in parts: %s", call.request.key.model.component, reason)
        in_parts = self.refusals.remember_parts(call, reason, entry)
        if self.options.builds:
            try:
                self.caches.store.publish(entry.manifest, entry.blobs)
            except StoreError:
                if self.options.ahead_of_time:
                    raise
            if self.caches.write_back:
                self.caches.write_back.send(entry)
        return in_parts

    def _gaps_of_parts(self, lookup: Lookup[Ready], key: Key) -> list[Difference]:
        """A process that builds tries the whole graph again, if the verdict is in doubt."""
        return lookup.gaps(key) or (retired.doubts(key) if self.options.builds else [])

    def _load_parts(self, call: Call, entry: Found) -> InParts:
        return self.refusals.remember_parts(
            call, ModelFault(parts_entry.reason_in(entry.blobs)), entry
        )

    def _lookup(self, call: Call, model: str, load: Callable[[Found], Loaded]) -> Lookup[Loaded]:
        rehearsal = warmup.current()
        return Lookup(
            self.caches,
            call.request,
            self.sizing.folders(call),
            labelled(model, self.sizing.shown(call.request.key)),
            call.fingerprint.structure,
            share_revisions=self.options.share_revisions,
            must_store=self.options.ahead_of_time,
            in_memory=lambda: [graph.entry for graph in self.graphs.all()],
            load=load,
            warn_once=self.reporter.warn_once,
            gaps=self.sizing.wanted(call).gaps,
            since=rehearsal.started if rehearsal else -math.inf,
        )

    def _is_sibling(self, call: Call) -> bool:
        """Whether it is one of several parts of one class. That they differ is worth no warning."""
        key = call.request.key
        entries = [*(graph.entry for graph in self.graphs.all()), *self.refusals.entries()]
        classes = {entry.manifest.key.module.class_name for entry in entries}
        return key.module.class_name in classes and not self.sizing.is_whole(key)


def _parts_may_help(refused: Refused, module: Served) -> bool:
    return rule_for(refused.reason).try_parts and module.may_run_in_parts()
