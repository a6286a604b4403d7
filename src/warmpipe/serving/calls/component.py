"""Answers one component's calls: with a graph, with its parts' graphs, or visibly with none."""

import contextlib
import copy
import functools
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from warmpipe.errors import CacheMiss, CompileError, WarmpipeError
from warmpipe.graph.call import Call, CallDescriber
from warmpipe.graph.errors import (
    BadCall,
    Disagreement,
    ModelFault,
    Opaque,
    OutOfMemory,
    Unsupported,
)
from warmpipe.graph.fingerprint.passthrough import Forward
from warmpipe.graph.runtime import cuda_graphs
from warmpipe.integrations.components import Component, parts_of
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.integrations.hooks import is_offloaded
from warmpipe.integrations.origin import Origin
from warmpipe.keys.manifest import Found
from warmpipe.keys.recipe import uses_cuda_graphs
from warmpipe.serving import warmup
from warmpipe.serving.calls import parts, report
from warmpipe.serving.calls.intercept import CallRouter
from warmpipe.serving.calls.parts import Division, Parts
from warmpipe.serving.misses.builder import StillBuilding, own_error
from warmpipe.serving.misses.graphs import Ready
from warmpipe.serving.misses.resolve import GraphSupplier, InParts, Traits
from warmpipe.serving.misses.restless import Restlessness
from warmpipe.serving.stats import with_advice

used_entries: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Found]] = (
    weakref.WeakKeyDictionary()
)
"""The entries that have served each module, for `save_pipe`."""

_REASONS = {CacheMiss: "miss", Unsupported: "unsupported state", ModelFault: "model fault"}
_IN_THE_MODULE = (Opaque, ModelFault, Disagreement, report.Regional)
"""The reasons for having no graph that need not apply to a module's parts."""


class ServedComponent:
    """A module whose calls go to graphs: a component, or a part of one. It holds none of it."""

    def __init__(
        self,
        component: Component,
        origin: Origin,
        supplier: GraphSupplier,
        on_request: Callable[[], None],
        among: "Parts[ServedComponent] | None" = None,
    ) -> None:
        self._name, self._kind = component.name, component.kind
        self._model = weakref.ref(component.model)
        self._model_key = origin.model_key(component.kind, component.model)
        self._is_part = among is not None
        # A rehearsal would hand on stale values, or skip the state that a VAE keeps.
        self._may_repeat = not (self._is_part or component.is_vae_half)
        self._origin = origin
        self._supplier = supplier
        self._on_request = on_request
        self._regional = supplier.options.regional and not self._is_part
        self._regional = self._regional and bool(parts_of(component, regional=True))
        self._parts = among or Parts(component.module, regional=self._regional)
        self._has_graphs_despite: str | None = None
        self._fate: report.Fate = None
        self._is_divided = False
        self._restlessness = Restlessness()
        self._describe(component.module)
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
        """Serves one call: observe it, find or build its graph, and run that.

        A module that can't have a graph runs its own code, and its parts are served in turn. Where
        anything else fails, say why and run it all eagerly, if `on_miss` allows.
        """
        division = parts.current() if self._is_part else None
        if self._is_part and (division is None or division.parts is not self._parts):
            return forward(*args, **kwargs)
        if warmup.current() is None and not self._is_part:
            self._on_request()
        if module is not self._describer.module():  # Only its `forward` was kept.
            self._describe(module)
        call, walks = None, self._describer.walks
        try:
            self._restlessness.raise_standing_reason()
            call = self._observe(forward, args, kwargs)
            graph = self._supplier.table.ready_for(call)
            return self._run(graph or self._find_or_build(call), call, division)
        except Exception as raised:
            reason, is_divided, call = self._weigh(own_error(raised), call)
        finally:
            self._supplier.builder.collect_garbage()
        run = functools.partial(forward, *args, **kwargs)
        if not is_divided:
            return self._once_in_rehearsal(call, lambda: self._run_eagerly(run, division))
        if self._regional:
            with contextlib.suppress(Exception):
                call = self._described(forward, args, kwargs) if warmup.current() else None
            return self._once_in_rehearsal(call, lambda: self._run_in_parts(run, reason))
        output = run() if self._is_part else self._run_in_parts(run, reason)
        self._restlessness.note(module, reason, call, was_walked=walks != self._describer.walks)
        return output

    @property
    def component(self) -> Component | None:
        """`None` once the module is gone."""
        module = self._describer.module()
        if module is None:
            return None
        model = self._model()
        return Component(self._name, self._kind, module, module if model is None else model)

    def report(self, component: Component) -> report.ComponentReport:
        served = self._parts.served.items() if self._is_divided else ()
        fates = {id(module): part._fate for module, ref in served if (part := ref())}
        return report.describe(component, self._fate, fates)

    def close(self) -> None:
        if not self._is_part:
            self._parts.close()
        self._router.remove(self)

    def _describe(self, module: torch.nn.Module) -> None:
        self._describer = CallDescriber(module, CONVENTIONS, self._supplier.options.mode)

    def _observe(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if self._regional:
            raise report.Regional("regional=True asks for its repeated blocks alone")
        return self._described(forward, args, kwargs)

    def _described(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if (model := self._model()) is not None:  # A part may outlive its model.
            self._model_key = self._origin.model_key(self._kind, model)
        return self._describer.describe(self._model_key, forward, args, kwargs)

    def _find_or_build(self, call: Call) -> Ready:
        rehearsal = warmup.current()
        if rehearsal and call.identity in rehearsal.problems:
            raise copy.copy(rehearsal.problems[call.identity])

        def is_divisible() -> bool:
            component = self.component
            return self._is_part or bool(component and parts_of(component))

        traits = Traits(is_divisible, lambda: self._has_offloading(anywhere=True))
        try:
            return self._supplier.find_or_build(call, self._origin.name, traits)
        except InParts as divided:
            self._used[divided.entry.manifest.id] = divided.entry
            raise ModelFault(str(divided)) from None

    def _run(self, graph: Ready, call: Call, division: Division | None) -> Any:
        entry_id, rehearsal = graph.entry.manifest.id, warmup.current()
        if graph.failure and not rehearsal and time.monotonic() < graph.failure.until:
            raise copy.copy(graph.failure.error)
        launch = functools.partial(self._launch, graph, call, division)
        try:
            if rehearsal and not (self._is_part or graph.runner.leaves_state):
                output = rehearsal.once((entry_id, call.signature, call.layout), launch)
            else:
                output = launch()
                if rehearsal:
                    rehearsal.note_call()
        except Disagreement as error:
            if not graph.entry.manifest.key.call.dynamic:
                raise
            self._supplier.pass_over(graph, call, error)
            return self._run(self._find_or_build(call), call, division)
        self._used[entry_id], self._fate = graph.entry, report.COMPILED
        self._restlessness.forget()
        if division:
            division.has_graphs = True
        if rehearsal:
            rehearsal.entries[entry_id] = self._kind
        return output

    def _launch(self, graph: Ready, call: Call, division: Division | None) -> Any:
        reporter = self._supplier.reporter
        wants_capture = uses_cuda_graphs(self._supplier.options.mode)
        offloaded = division.is_offloaded if division else self._is_offloaded(anywhere=False)
        try:
            output, way, was_checked = graph.runner(call, capture=wants_capture and not offloaded)
        except Exception as error:
            self._supplier.note_failed_run(graph, own_error(error))
            raise
        graph.failure = None
        if was_checked:
            self._supplier.builder.has_garbage = True
        reporter.add(compiled_calls=1, checks=was_checked, **({way: 1} if wants_capture else {}))
        if wants_capture and way == "uncaptured_calls" and call.device.type == "cuda":
            reason = "its weights are offloaded" if offloaded else graph.runner.why_uncaptured
            message = f"{self._kind} runs compiled, without a CUDA graph: {reason}"
            reporter.warn_once(message, message)
        return output

    def _is_offloaded(self, *, anywhere: bool) -> bool:
        """It matters only to CUDA graphs."""
        is_captured = uses_cuda_graphs(self._supplier.options.mode)
        return is_captured and self._has_offloading(anywhere=anywhere)

    def _has_offloading(self, *, anywhere: bool) -> bool:
        if (model := self._model()) is None:
            return False
        return is_offloaded(model.modules() if anywhere else [model, *model.children()])

    def _weigh(
        self, error: WarmpipeError, call: Call | None
    ) -> tuple[WarmpipeError, bool, Call | None]:
        """The reason to keep, whether to serve the parts, and the call unless it may keep state."""
        reason = copy.copy(error)  # A traceback would hold the module.
        if call and isinstance(error, OutOfMemory):
            cuda_graphs.make_room(call.device)  # For the eager run.
        is_divided = isinstance(error, _IN_THE_MODULE) and self._has_parts()
        if not isinstance(error, BadCall):
            self._fate, self._is_divided = reason, is_divided
        return reason, is_divided, call if is_divided or self._explain(error, call) else None

    def _has_parts(self) -> bool:
        """Whether its own code may run, with no complaint. That of a part always may."""
        if self._is_part:
            return True
        component = self.component
        assert component is not None
        return self._parts.refresh(
            component,
            lambda part: ServedComponent(
                part, self._origin, self._supplier, self._on_request, self._parts
            ),
        )

    def _run_in_parts(self, run: Callable[[], Any], reason: WarmpipeError) -> Any:
        """If none of its parts can have a graph either, the call was an eager one."""
        division = Division(self._parts, self._is_offloaded(anywhere=True))
        with parts.dividing(division):
            output = run()
        if division.has_graphs:
            self._has_graphs_despite = str(reason)
        elif self._has_graphs_despite != str(reason):  # A step cache may have skipped them all.
            causes = (part._fate for ref in self._parts.served.values() if (part := ref()))
            cause = next((c for c in causes if isinstance(c, WarmpipeError)), reason)
            self._explain(cause if self._regional else reason, None)
            self._supplier.reporter.add(eager_calls=1)
        return output

    def _run_eagerly(self, run: Callable[[], Any], division: Division | None) -> Any:
        if division:
            division.has_graphs = True  # What keeps it from one has been told.
        try:
            with parts.dividing(None):
                output = run()
        finally:
            self._supplier.builder.background.note_end_of_call()
        rehearsal = warmup.current()
        self._supplier.reporter.add(eager_calls=not (rehearsal and rehearsal.is_unfinished))
        return output

    def _explain(self, error: WarmpipeError, call: Call | None) -> bool:
        """Says why a call has no graph, and whether one could serve it.

        Raises unless it may run eagerly.
        """
        if isinstance(error, BadCall):
            return False  # The module's own code will say why.
        policy, kind = self._supplier.options.on_miss, self._kind
        rehearsal = warmup.current()
        if rehearsal and isinstance(error, StillBuilding):
            rehearsal.is_unfinished = True
        elif rehearsal and rehearsal.collects_problems:
            topic = call.identity if call else (kind, str(error))
            rehearsal.problems.setdefault(topic, self._for_user(error))
        elif policy == "raise" or (rehearsal and policy != "eager"):
            raise self._for_user(error) from error.__cause__
        elif not isinstance(error, StillBuilding) and self._supplier.reporter.warn_eager(
            kind, error
        ):
            reasons = (text for cls, text in _REASONS.items() if isinstance(error, cls))
            self._supplier.caches.store.count("eager", reason=next(reasons, "machine fault"))
        return not isinstance(error, CompileError)

    def _for_user(self, error: WarmpipeError) -> WarmpipeError:
        if not isinstance(error, CompileError | report.Regional):
            return copy.copy(error)
        return CompileError(f"{self._kind} can't be compiled: {with_advice(error)}")

    def _once_in_rehearsal(self, call: Call | None, run: Callable[[], Any]) -> Any:
        """Spares a rehearsal the repeats of a call that runs in Python."""
        rehearsal = warmup.current()
        if rehearsal and call and self._may_repeat:
            return rehearsal.once((self, call.identity), run)
        return run()
