"""Runs jobs: rehearses each call under an attachment, as a user's script would make it."""

import contextlib
import functools
import gc
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from warmpipe.errors import CacheMiss, WarmpipeError
from warmpipe.graph.device.without_torch import library_version
from warmpipe.graph.ranks import pretending, stand_ins
from warmpipe.integrations.notation import Need
from warmpipe.keys.explain import shortened
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Manifest
from warmpipe.lookup import Caches
from warmpipe.plan import replay
from warmpipe.plan.job import Job, Source
from warmpipe.plan.loading.pipelines import load_pipeline, revision_label, switched
from warmpipe.plan.pipeline_calls import call_arguments
from warmpipe.serving import prefetch
from warmpipe.serving.misses.scheduler import Scheduler
from warmpipe.serving.misses.warmup import Rehearsal
from warmpipe.serving.options import AttachOptions
from warmpipe.serving.target import AttachedTarget
from warmpipe.store import LockTimeout, Store
from warmpipe.system import settings

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "JOB_COMPLETION_INDEX")

logger = logging.getLogger("warmpipe")


@dataclass
class JobResult:
    """The graphs that a job has, and the reasons for those that it lacks."""

    job: Job
    entries: dict[str, str] = field(default_factory=dict)
    """The component of each graph that is ready, by entry id."""
    keys: dict[str, Key] = field(default_factory=dict)
    """By id, all that a node needs: those graphs, and the entries that say to serve in parts."""
    compiled: set[str] = field(default_factory=set)
    reused: set[str] = field(default_factory=set)
    problems: list[WarmpipeError] = field(default_factory=list)
    unserved: dict[Need, str] | None = None
    """The needs that its calls did not meet, with the reasons. `None` if it made no call."""


def build(
    jobs: list[Job],
    cache_dir: Path,
    *,
    retry: bool,
    at_once: settings.Jobs = 1,
    weights: bool = True,
) -> list[JobResult]:
    """Builds what no other worker is building. Then waits for the rest, or takes it over."""
    runner = _JobRunner(Store(cache_dir), at_once, weights)
    options: dict[str, Any] = {"on_miss": "compile", "ahead_of_time": True, "only_fastest": True}
    outcomes = [*map(JobResult, _in_turn(jobs))]
    runner.run(outcomes, **options, retry=retry, wait_for_others=False)
    unfinished = [o for o in outcomes if any(isinstance(p, LockTimeout) for p in o.problems)]
    runner.run(unfinished, **options)
    if runner.caches.write_back:
        runner.caches.write_back.finish()
    _add_unserved_calls(outcomes)
    return outcomes


def check(jobs: list[Job], cache_dir: Path, *, weights: bool = True) -> list[JobResult]:
    """Finds the graphs that the jobs need. It compiles nothing, and stores only downloads."""
    store, outcomes = Store(cache_dir, read_only=True), [*map(JobResult, _in_turn(jobs))]
    runner = _JobRunner(store, 1, weights)
    runner.caches = runner.caches._replace(downloads=Store(cache_dir))
    runner.run(outcomes, on_miss="raise")
    for each in outcomes:
        each.entries = {_id_serving(store, each.keys[i]): kind for i, kind in each.entries.items()}
    _add_unserved_calls(outcomes)
    return outcomes


def stored_entries(outcomes: list[JobResult], cache_dir: Path) -> list[Manifest]:
    """The entries that the jobs used, as stored: another worker's build may have won."""
    store, found = Store(cache_dir, read_only=True), []
    for entry_id, key in {i: key for each in outcomes for i, key in each.keys.items()}.items():
        if (manifest := store.at(key, fresh=True)) is None:
            raise CacheMiss(
                f"entry {entry_id[:8]} was removed from {store.root} during the build. "
                "If WARMPIPE_MAX_SIZE did that, raise it."
            )
        found.append(manifest)
    return found


def _in_turn(jobs: list[Job]) -> list[Job]:
    """The jobs grouped by pipeline. Each worker starts at another one, by its rank."""
    jobs = [
        replace(job, source=replace(job.source, rank=rank))
        for job in jobs
        for rank in range(job.source.parallel.world_size if job.source.parallel else 1)
    ]
    order = {source: index for index, source in enumerate(dict.fromkeys(j.source for j in jobs))}
    grouped = sorted(jobs, key=lambda job: order[job.source])
    ranks = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    start = next((int(rank[-9:]) for rank in ranks if rank.isdecimal()), 0) % len(grouped)
    return grouped[start:] + grouped[:start]


def _add_unserved_calls(outcomes: list[JobResult]) -> None:
    """Makes a problem of each need that no job has met. Another rank's job may have."""
    called = [(each, each.unserved) for each in outcomes if each.unserved is not None]
    settled = {need for each, left in called for need in each.job.needs if need not in left}
    for outcome, left in called:
        changed = [f"{n} {v}" for n, v in outcome.job.versions if library_version(n) != v]
        for need in [need for need in left if need not in settled]:
            settled.add(need)
            call = f"the recorded call {shortened(need.call, 400)}"
            if changed:  # Other versions may describe the very same call in another way.
                advice = "Record under these versions, and plan again."
                logger.warning("can't check %s, as it had %s. %s", call, ", ".join(changed), advice)
            else:
                outcome.problems.append(CacheMiss(f"{call} would not be served: {left[need]}."))


def _id_serving(store: Store, key: Key) -> str:
    """The id of the entry that has this key's graph. It may be another revision's."""
    stored = store.scan(key.folder, fresh=True)
    copy = next((m for m in stored if m.key.with_revision(key.model.revision) == key), None)
    return store.original_id(copy) if copy else key.id


class _JobRunner:
    def __init__(self, store: Store, at_once: settings.Jobs, weights: bool) -> None:
        store.check_access()
        self._at_once, self._weights = at_once, weights
        self.caches = Caches.open(store)
        self._loaded: dict[Source, Any] = {}
        self._unloadable: dict[Source, WarmpipeError] = {}

    def run(self, outcomes: list[JobResult], **common: Any) -> None:
        """Fills in the outcomes. One pipeline is in memory at a time, with its graphs' builds."""
        for source, group in itertools.groupby(outcomes, lambda outcome: outcome.job.source):
            pending, options = list(group), common
            with self._as_rank(source), switched(source), Scheduler(self._at_once) as scheduler:
                while pending:
                    started = len(scheduler.started)
                    left = [self._try(outcome, scheduler, options) for outcome in pending]
                    scheduler.wait()
                    # A build beside it may have taken a job's lock, or its memory.
                    was_busy = len(scheduler.started) > started
                    pairs = zip(pending, left, strict=True)
                    pending = [o for o, again in pairs if again or (was_busy and o.problems)]
                    options = common | {"retry": False}

    @contextlib.contextmanager
    def _as_rank(self, source: Source) -> Iterator[None]:
        if source.parallel is None:
            yield
            return
        with pretending.as_rank(source.rank, source.parallel.world_size):
            try:
                yield
            finally:
                self._loaded.clear()  # Its process groups end here.

    def _try(self, outcome: JobResult, scheduler: Scheduler, common: dict[str, Any]) -> bool:
        """Rehearses one job, and notes its problems. Returns whether it left builds running."""
        outcome.problems, rehearsal = [], None
        try:
            pipe = self._pipeline(outcome.job.source)
            logger.info("calling %s", outcome.job)
            # If a factory has joined real ranks, the others are at other jobs.
            with stand_ins.alone(is_strict=False):
                rehearsal = Rehearsal(collects_problems=True, scheduler=scheduler)
                call = functools.partial(self._rehearse, pipe, outcome, rehearsal, common)
                _explained("the call failed", call)
        except WarmpipeError as error:
            outcome.problems.append(error.with_traceback(None))
        return rehearsal is not None and rehearsal.is_unfinished

    def _pipeline(self, source: Source) -> Any:
        if source in self._unloadable:
            raise self._unloadable[source]
        if source not in self._loaded:
            self._loaded.clear()
            gc.collect()
            name = source.model or source.factory
            logger.info("loading %s", name)
            if source.model:
                prefetch.before_loading(self.caches, source.model)
            load = functools.partial(load_pipeline, source, weights=self._weights)
            try:
                with pretending.keeping_own_objects():
                    self._loaded[source] = _explained(f"can't load {name}", load)
            except WarmpipeError as error:
                self._unloadable[source] = error
                raise
        return self._loaded[source]

    def _rehearse(
        self, pipe: Any, outcome: JobResult, rehearsal: Rehearsal, common: dict[str, Any]
    ) -> None:
        job = outcome.job
        is_made_up = any(step.makes_up_weights for step in job.source.setup)
        options = AttachOptions(
            revision=revision_label(job.source, weights=self._weights),
            has_real_weights=self._weights and not is_made_up,
            components=job.components,
            mode=job.mode,
            dynamic=job.dynamic,
            regional=job.regional,
            channels_last=job.channels_last,
            **common,
        )
        arguments = call_arguments(pipe, job)
        target = AttachedTarget(pipe, self.caches, options)
        target.resolver.graphs.built_here = outcome.compiled
        target.resolver.graphs.reused_here = outcome.reused
        try:
            if job.needs:
                outcome.unserved = replay.rehearse(pipe, job, target, rehearsal, arguments)
            else:
                target.rehearse(rehearsal, (), arguments)
        finally:
            target.close()
            outcome.entries, outcome.keys = rehearsal.entries, rehearsal.keys
            outcome.problems += rehearsal.problems.values()
        if not (outcome.entries or outcome.problems or outcome.unserved or rehearsal.is_unfinished):
            used = "none of the components" if job.components else "no denoiser or VAE"
            raise WarmpipeError(f"the call used {used}.")


def _explained(what: str, action: Callable[[], Any]) -> Any:
    """Runs the action, and turns another library's error, or the user's, into one of ours."""
    try:
        return action()
    except WarmpipeError:
        raise
    except Exception as error:
        raise WarmpipeError(f"{what}: {type(error).__name__}: {error}") from None
