"""Answers one component's calls: with a graph, or visibly without one."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from warmpipe.errors import CacheMiss, CompileError, WarmpipeError
from warmpipe.graph.call import Call, CallDescriber
from warmpipe.graph.faults import ModelFault, Unsupported
from warmpipe.graph.passthrough import Forward
from warmpipe.integrations.components import Component, repeated_blocks
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.integrations.offload import is_offloaded
from warmpipe.integrations.origin import Origin
from warmpipe.keys.manifest import Found
from warmpipe.keys.recipe import uses_cuda_graphs
from warmpipe.serving import warmup
from warmpipe.serving.graphs import Ready
from warmpipe.serving.intercept import CallRouter
from warmpipe.serving.reporting import with_advice
from warmpipe.serving.supplier import GraphSupplier, StillBuilding

used_entries: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Found]] = (
    weakref.WeakKeyDictionary()
)
"""The entries that have served each module, for `save_pipe`."""

_REASONS = {CacheMiss: "miss", Unsupported: "unsupported state", ModelFault: "model fault"}


class ServedComponent:
    """A module whose calls go to graphs. It may be any subtree of a model."""

    def __init__(
        self,
        component: Component,
        origin: Origin,
        supplier: GraphSupplier,
        on_request: Callable[[], None],
    ) -> None:
        self.component = component
        self._origin = origin
        self._supplier = supplier
        self._on_request = on_request
        self._describer = CallDescriber(component.module, CONVENTIONS, supplier.options.mode)
        self._used = used_entries.setdefault(component.module, {})
        self._blocks: list[ServedComponent] = []
        self._router = CallRouter.of(component.module)
        self._router.add(self)
        self._only_blocks = supplier.options.regional and self._serve_blocks()

    def __call__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Serves one call: observe it, find or build its graph, and run that.

        Where any of those fails, say why and run the module's own code, if `on_miss` allows.
        """
        if warmup.current() is None:
            self._on_request()
        if self._only_blocks:
            return self._run_around_blocks(forward, args, kwargs)
        call = None
        try:
            call = self._observe(forward, args, kwargs)
            graph = self._supplier.table.ready_for(call) or self._find_or_build(call)
            return self._run(graph, call)
        except WarmpipeError as error:
            self._explain(error, call)
            # A module that can't be compiled may keep state between its calls.
            call = None if isinstance(error, CompileError) else call

        def run_eagerly() -> Any:
            self._supplier.reporter.add(eager_calls=1)
            return forward(*args, **kwargs)

        return self._once_in_rehearsal(call, run_eagerly)

    def close(self) -> None:
        for block in self._blocks:
            block.close()
        self._router.remove(self)

    def _observe(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        model = self._origin.model_key(self.component.kind, self.component.model)
        return self._describer.describe(model, forward, args, kwargs)

    def _find_or_build(self, call: Call) -> Ready:
        rehearsal = warmup.current()
        if rehearsal and call.identity in rehearsal.problems:
            raise copy.copy(rehearsal.problems[call.identity])
        return self._supplier.find_or_build(call, self._origin.name, warming=bool(rehearsal))

    def _run(self, graph: Ready, call: Call) -> Any:
        entry_id = graph.entry.manifest.id
        self._used[entry_id] = graph.entry
        launch = functools.partial(self._launch, graph, call)
        if rehearsal := warmup.current():
            rehearsal.entries[entry_id] = self.component.kind
            return rehearsal.once((entry_id, call.signature), launch)
        return launch()

    def _launch(self, graph: Ready, call: Call) -> Any:
        reporter = self._supplier.reporter
        wants_capture = uses_cuda_graphs(self._supplier.options.mode)
        offloaded = is_offloaded(self.component.model)
        output, way = graph.runner(call, capture=wants_capture and not offloaded)
        reporter.add(compiled_calls=1, **({way: 1} if wants_capture else {}))
        if wants_capture and way == "uncaptured_calls" and call.device.type == "cuda":
            reason = "its weights are offloaded" if offloaded else graph.runner.why_uncaptured
            message = f"{self.component.kind} runs compiled, without a CUDA graph: {reason}"
            reporter.warn_once(message, message)
        return output

    def _explain(self, error: WarmpipeError, call: Call | None) -> None:
        """Says why a call has no graph. Raises unless it may run eagerly."""
        policy, kind = self._supplier.options.on_miss, self.component.kind
        rehearsal = warmup.current()
        if rehearsal and rehearsal.collects_problems:
            topic = call.identity if call else (kind, str(error))
            rehearsal.problems.setdefault(topic, self._for_user(error))
        elif policy == "raise" or (rehearsal and policy != "eager"):
            raise self._for_user(error) from error.__cause__
        elif not isinstance(error, StillBuilding):
            if isinstance(error, ModelFault) and error.try_blocks and self._serve_blocks():
                kind += ", but for its repeated blocks,"
            if self._supplier.reporter.warn_eager(kind, error):
                reasons = (text for cls, text in _REASONS.items() if isinstance(error, cls))
                self._supplier.caches.store.count("eager", reason=next(reasons, "machine fault"))

    def _for_user(self, error: WarmpipeError) -> WarmpipeError:
        if not isinstance(error, CompileError):
            return copy.copy(error)
        message = f"{self.component.kind} can't be compiled: {with_advice(error)}"
        if isinstance(error, ModelFault) and error.try_blocks and repeated_blocks(self.component):
            message += " regional=True compiles its repeated blocks alone."
        return CompileError(message)

    def _serve_blocks(self) -> bool:
        """Has the repeated blocks served on their own. Returns whether there are any."""
        self._blocks = self._blocks or [
            ServedComponent(block, self._origin, self._supplier, self._on_request)
            for block in repeated_blocks(self.component)
        ]
        return bool(self._blocks)

    def _run_around_blocks(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        call = None
        with contextlib.suppress(WarmpipeError):
            call = self._observe(forward, args, kwargs) if warmup.current() else None
        return self._once_in_rehearsal(call, lambda: forward(*args, **kwargs))

    def _once_in_rehearsal(self, call: Call | None, run: Callable[[], Any]) -> Any:
        """Spares a rehearsal the repeats of an eager call. A VAE may keep state between calls."""
        rehearsal = warmup.current()
        if rehearsal and call and not self.component.is_vae_half:
            return rehearsal.once((self, call.identity), run)
        return run()
