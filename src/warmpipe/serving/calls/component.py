"""Answers the calls of one component, with its graph, its parts' graphs or eager code."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from warmpipe.errors import CompileError, WarmpipeError
from warmpipe.graph.call import Call, CallDescriber
from warmpipe.graph.errors import BadCall, HalfDone, Opaque, OutOfMemory, Watched
from warmpipe.graph.fingerprint.passthrough import Forward
from warmpipe.graph.runtime import cuda_graphs
from warmpipe.graph.torch_compat import internals
from warmpipe.integrations.components import Component, parts_of
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.integrations.hooks import is_offloaded
from warmpipe.integrations.origin import Origin
from warmpipe.keys.manifest import Found
from warmpipe.keys.recipe import uses_cuda_graphs
from warmpipe.serving.calls import needs, parts, report
from warmpipe.serving.calls.intercept import CallRouter
from warmpipe.serving.calls.parts import Parts, PartsCall
from warmpipe.serving.misses import warmup
from warmpipe.serving.misses.giving_up import WastedWork
from warmpipe.serving.misses.outcomes import InParts, Outcome, Pending, Ready, Refused
from warmpipe.serving.misses.refusals import Regional, rule_for
from warmpipe.serving.misses.resolve import Resolver
from warmpipe.serving.stats import with_advice
from warmpipe.store.contents.counters import CallCount, CallOutcome, Verdict

used_entries = weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Found]]()
"""The entries that have served each module, for `save_pipe`."""

_REGIONAL = InParts(Regional("regional=True asks for its repeated blocks alone"))
_NO_SECOND_TRY = (
    "Eager code can't take over, since it would repeat collective calls or writes to state."
)

Run = Callable[[], Any]


class ServedComponent:
    """A component, or a part of one, whose calls go to graphs. It does not keep it alive."""

    def __init__(
        self,
        component: Component,
        origin: Origin,
        resolver: Resolver,
        on_request: Callable[[], None],
        among: "Parts[ServedComponent] | None" = None,
    ) -> None:
        self.model_name = origin.name
        self._name, self._kind = component.name, component.kind
        self._model = weakref.ref(component.model)
        self._model_key = origin.model_key(component.kind, component.model)
        self._origin, self._resolver, self._on_request = origin, resolver, on_request
        self._is_part = among is not None
        # Repeating an output would hand on stale values, or skip the state that a VAE keeps.
        self._may_repeat = not (self._is_part or component.is_vae_half)
        self._regional = resolver.options.regional and not self._is_part
        self._regional = self._regional and bool(parts_of(component, regional=True))
        self._captures = uses_cuda_graphs(resolver.options.mode)
        self._parts = among or Parts(component.module, regional=self._regional)
        self._had_graphs_despite: str | None = None
        self._waste = WastedWork()
        self._last: Outcome | None = None
        self._history = report.History()
        self._describer = CallDescriber(component.module, CONVENTIONS, resolver.options.mode)
        self._used = used_entries.setdefault(component.module, {})
        self._router = CallRouter.of(component.module)
        self._router.add(self)

    def __call__(
        self,
        module: torch.nn.Module,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if self._is_part or (asked := needs.current.get()) is None:
            return self._serve(module, forward, args, kwargs)
        with asked.calling(self._name, self._resolver.options, type(module).forward, args, kwargs):
            return self._serve(module, forward, args, kwargs)

    def _serve(
        self,
        module: torch.nn.Module,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Serves one call: describes it, resolves it to an outcome, and acts on that."""
        outer = parts.current.get() if self._is_part else None
        if self._is_part and (outer is None or outer.parts is not self._parts):
            return forward(*args, **kwargs)
        if not (self._is_part or warmup.current()):
            self._on_request()
        resolver, call, walks = self._resolver, None, self._describer.walks
        outcome: Outcome | None = _REGIONAL if self._regional else self._waste.given_up()
        try:
            if outcome is None:
                call = self._describe(module, forward, args, kwargs)
                outcome = resolver.resolve(call, self)
                while isinstance(outcome, Ready):
                    try:
                        return self._run_graph(outcome, call, outer)
                    except Exception as error:
                        if call.has_had_effects:
                            raise
                        outcome = resolver.after_failed_run(error, self, call, outcome)
        except Exception as error:
            # The model's own mode, as that of a guider's hook, keeps only this part in Python.
            is_own_mode = isinstance(error, Watched) and outer and not outer.is_watched
            outcome = resolver.after_error(Opaque(str(error)) if is_own_mode else error, self)
            if asked := needs.current.get():
                asked.refuse(outcome.reason)
            if call and call.has_had_effects:
                raise HalfDone(f"{outcome.reason}. {_NO_SECOND_TRY}") from error.__cause__ or error
        finally:
            resolver.builder.collect_garbage()

        if call and call.answer:
            answer, call.answer = call.answer, None  # An error's traceback refers to the call.
            resolver.reporter.add(eager_calls=1)
            self._count("eager", outcome if isinstance(outcome, Refused) else None)
            return answer()
        run = functools.partial(forward, *args, **kwargs)
        if isinstance(outcome, Pending | Refused):
            return self._run_eagerly(run, outcome, call, outer)
        assert isinstance(outcome, InParts)
        if self._regional:  # Only a rehearsal needs its call described, to skip the repeats.
            with contextlib.suppress(Exception):
                call = self._describe(module, forward, args, kwargs) if warmup.current() else None
            return self._once_in_rehearsal(call, lambda: self._run_in_parts(run, _REGIONAL))
        output = self._run_in_parts(run, outcome)
        self._waste.note(module, outcome, call, was_walked=walks != self._describer.walks)
        return output

    @property
    def component(self) -> Component | None:
        """`None` once the module is gone."""
        module = self._describer.module()
        if module is None:
            return None
        model = self._model()
        return Component(self._name, self._kind, module, module if model is None else model)

    def may_run_in_parts(self) -> bool:
        """Whether its Python may run without a warning. A part's may, even with no part inside."""
        if self._is_part or self._parts.served:
            return True
        return bool((component := self.component) and parts_of(component))

    def is_offloaded(self) -> bool:
        model = self._model()
        return model is not None and is_offloaded(model.modules())

    def report(self, component: Component) -> report.ComponentReport:
        served = self._parts.served.items()
        outcomes = {id(module): part._last for module, ref in served if (part := ref())}
        return report.describe(component, self._last, outcomes, self._history)

    def close(self) -> None:
        if not self._is_part:
            self._parts.close()
        self._router.remove(self)

    def _describe(
        self,
        module: torch.nn.Module,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Call:
        if module is not self._describer.module():  # Only its `forward` was kept.
            self._describer = CallDescriber(module, CONVENTIONS, self._resolver.options.mode)
        if (model := self._model()) is not None:  # A part may outlive its model.
            self._model_key = self._origin.model_key(self._kind, model)
        call = self._describer.describe(self._model_key, forward, args, kwargs)
        if asked := needs.current.get():
            asked.note(call, is_part=self._is_part or self._regional)
        return call

    def _count(self, outcome: CallOutcome, why: InParts | Pending | Refused | None = None) -> None:
        """Counts a call, for the report and for `cachectl stats`."""
        self._history.add(outcome, why)
        self._count_in_cache(outcome, report.label(why))

    def _count_in_cache(self, outcome: CallOutcome | Verdict, reason: str = "") -> None:
        if not self._resolver.options.ahead_of_time:  # A build's calls are not requests.
            count = CallCount(self.model_name, self._kind, outcome, reason)
            self._resolver.caches.store.count_call(count)

    def _run_graph(self, graph: Ready, call: Call, outer: PartsCall | None) -> Any:
        entry_id, rehearsal = graph.entry.manifest.id, warmup.current()
        if rehearsal and not (self._is_part or graph.runner.has_effects(rehearsal.is_in_step)):
            launch = functools.partial(self._launch, graph, call, outer)
            output = rehearsal.once((entry_id, call.signature, call.layout), launch)
        else:
            output = self._launch(graph, call, outer)
            if rehearsal:
                rehearsal.note_call()
        self._note_use(graph.entry)
        self._last = graph
        self._waste.forget()
        if outer:
            outer.is_accounted_for = True
        if rehearsal:
            rehearsal.entries[entry_id] = self._kind
            rehearsal.keys[entry_id] = graph.entry.manifest.key
        return output

    def _note_use(self, entry: Found) -> None:
        manifest = entry.manifest
        self._resolver.caches.note_use(manifest)
        if manifest.id not in self._used:  # It takes the place of its earlier revisions.
            revision = manifest.key.model.revision
            for earlier_id, earlier in [*self._used.items()]:
                if earlier.manifest.key.with_revision(revision) == manifest.key:
                    self._used.pop(earlier_id, None)
        self._used[manifest.id] = entry

    def _launch(self, graph: Ready, call: Call, outer: PartsCall | None) -> Any:
        reporter, offloaded = self._resolver.reporter, outer and outer.is_offloaded
        if self._captures and not outer and (model := self._model()) is not None:
            offloaded = is_offloaded([model, *model.children()])
        output, way, was_checked = self._resolver.verifier.run(
            graph, call, self._count_in_cache, capture=self._captures and not offloaded
        )
        self._count("compiled")
        if call.has_garbage:
            self._resolver.builder.has_garbage = True
        reporter.add(compiled_calls=1, checks=was_checked, **({way: 1} if self._captures else {}))
        if self._captures and way == "uncaptured_calls" and call.device.type == "cuda":
            reason = "its weights are offloaded" if offloaded else graph.runner.why_uncaptured
            reporter.warn_once(f"{self._kind} runs compiled, without a CUDA graph: {reason}")
        return output

    def _run_in_parts(self, run: Run, outcome: InParts) -> Any:
        """If none of its parts can have a graph either, the call counts as an eager one."""
        self._last, reason = outcome, outcome.reason
        if outcome.entry:
            self._note_use(outcome.entry)
            if rehearsal := warmup.current():
                rehearsal.keys[outcome.entry.manifest.id] = outcome.entry.manifest.key
        if self._is_part:  # The parts inside it are served already.
            self._count("parts", outcome)
            return run()
        component = self.component
        assert component is not None
        self._parts.refresh(
            component,
            lambda part: ServedComponent(
                part, self._origin, self._resolver, self._on_request, self._parts
            ),
        )
        is_watched = internals.active_mode() is not None
        own = PartsCall(self._parts, self._captures and self.is_offloaded(), is_watched)
        with parts.within(own):
            output = run()
        if own.is_accounted_for:
            self._had_graphs_despite = str(reason)
        elif self._had_graphs_despite != str(reason):  # A step cache may have skipped them all.
            outcomes = (part._last for ref in self._parts.served.values() if (part := ref()))
            causes = (each.reason for each in outcomes if isinstance(each, InParts | Refused))
            self._tell(refused := Refused(next(causes, reason) if self._regional else reason), None)
            self._resolver.reporter.add(eager_calls=1)
            self._count("eager", refused)
            return output
        self._count("parts", outcome)
        return output

    def _run_eagerly(
        self, run: Run, outcome: Pending | Refused, call: Call | None, outer: PartsCall | None
    ) -> Any:
        rehearsal = warmup.current()
        if isinstance(outcome, Pending):
            self._last = outcome
            if rehearsal:
                rehearsal.is_unfinished = True
        else:
            if call and isinstance(outcome.reason, OutOfMemory):
                cuda_graphs.make_room(call.device)
            if not isinstance(outcome.reason, BadCall):  # Then eager code raises its own error.
                self._last = Refused(outcome.reason)
                self._tell(outcome, call)
            if isinstance(outcome.reason, CompileError):
                call = None  # A call that no graph can serve may keep state, so it is not repeated.
        if outer:
            outer.is_accounted_for = True

        def counted() -> Any:
            try:
                with parts.within(None):
                    output = run()
            finally:
                self._resolver.builder.scheduler.start_queued()
            if not (rehearsal and rehearsal.is_unfinished):
                self._resolver.reporter.add(eager_calls=1)
                self._count("eager", outcome)
            return output

        return self._once_in_rehearsal(call, counted)

    def _tell(self, refused: Refused, call: Call | None) -> None:
        """Says why a call has no graph: by raising, in a rehearsal's problems, or in a warning."""
        reason, rehearsal = refused.reason, warmup.current()
        if self._resolver.refusals.must_raise():
            self._count("raised", refused)
            raise self._for_user(reason) from refused.cause
        if rehearsal and rehearsal.collects_problems:
            topic = call.identity if call else (self._kind, str(reason))
            rehearsal.problems.setdefault(topic, self._for_user(reason))
        elif self._resolver.reporter.warn_eager(self._kind, reason):
            self._resolver.caches.store.count("eager", reason=rule_for(reason).label)

    def _for_user(self, reason: WarmpipeError) -> WarmpipeError:
        if not isinstance(reason, CompileError | Regional):
            return copy.copy(reason)
        return CompileError(f"{self._kind} can't be compiled: {with_advice(reason)}")

    def _once_in_rehearsal(self, call: Call | None, run: Run) -> Any:
        """Spares a rehearsal the repeats of a call that runs in Python."""
        rehearsal = warmup.current()
        if rehearsal and call and self._may_repeat and not rehearsal.is_in_step:
            return rehearsal.once((self, call.identity), run)
        return run()
