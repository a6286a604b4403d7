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
from warmpipe.graph.faults import BadCall, Disagreement, ModelFault, Unsupported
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
from warmpipe.serving.supplier import GraphSupplier, StillBuilding, own_error

used_entries: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Found]] = (
    weakref.WeakKeyDictionary()
)
"""The entries that have served each module, for `save_pipe`."""

_REASONS = {CacheMiss: "miss", Unsupported: "unsupported state", ModelFault: "model fault"}


class ServedComponent:
    """A module whose calls go to graphs. It may be any subtree of a model, and holds none of it."""

    def __init__(
        self,
        component: Component,
        origin: Origin,
        supplier: GraphSupplier,
        on_request: Callable[[], None],
    ) -> None:
        self._name, self._kind = component.name, component.kind
        self._model = weakref.ref(component.model)
        self._model_key = origin.model_key(component.kind, component.model)
        self._is_vae_half = component.is_vae_half
        self._origin = origin
        self._supplier = supplier
        self._on_request = on_request
        self._describer = CallDescriber(component.module, CONVENTIONS, supplier.options.mode)
        self._used = used_entries.setdefault(component.module, {})
        self._blocks: list[ServedComponent] = []
        self._router = CallRouter.of(component.module)
        self._router.add(self)
        self._only_blocks = supplier.options.regional and self._serve_blocks()

    def __call__(
        self,
        module: torch.nn.Module,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Serves one call: observe it, find or build its graph, and run that.

        Where any of those fails, say why and run the module's own code, if `on_miss` allows.
        """
        if warmup.current() is None:
            self._on_request()
        if module is not self._describer.module():  # Only its `forward` was kept.
            self._describer = CallDescriber(module, CONVENTIONS, self._supplier.options.mode)
        if self._only_blocks:
            return self._run_around_blocks(forward, args, kwargs)
        call = None
        try:
            call = self._observe(forward, args, kwargs)
            return self._run(
                self._supplier.table.ready_for(call) or self._find_or_build(call), call
            )
        except Exception as error:
            # A module that can't be compiled may keep state between its calls.
            call = call if self._explain(own_error(error), call) else None

        def run_eagerly() -> Any:
            output = forward(*args, **kwargs)
            self._supplier.reporter.add(eager_calls=1)
            return output

        return self._once_in_rehearsal(call, run_eagerly)

    @property
    def component(self) -> Component | None:
        """`None` once the module is gone."""
        module = self._describer.module()
        if module is None:
            return None
        model = self._model()
        return Component(self._name, self._kind, module, module if model is None else model)

    def close(self) -> None:
        for block in self._blocks:
            block.close()
        self._router.remove(self)

    def _observe(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if (model := self._model()) is not None:  # A part may outlive its model.
            self._model_key = self._origin.model_key(self._kind, model)
        return self._describer.describe(self._model_key, forward, args, kwargs)

    def _find_or_build(self, call: Call) -> Ready:
        rehearsal = warmup.current()
        if rehearsal and call.identity in rehearsal.problems:
            raise copy.copy(rehearsal.problems[call.identity])
        return self._supplier.find_or_build(call, self._origin.name, warming=bool(rehearsal))

    def _run(self, graph: Ready, call: Call) -> Any:
        entry_id, rehearsal = graph.entry.manifest.id, warmup.current()
        launch = functools.partial(self._launch, graph, call)
        try:
            topic = entry_id, call.signature, call.layout
            output = rehearsal.once(topic, launch) if rehearsal else launch()
        except Disagreement as error:
            if not graph.entry.manifest.key.call.dynamic:
                raise
            self._supplier.pass_over(graph, call, error)
            return self._run(self._find_or_build(call), call)
        self._used[entry_id] = graph.entry
        if rehearsal:
            rehearsal.entries[entry_id] = self._kind
        return output

    def _launch(self, graph: Ready, call: Call) -> Any:
        reporter, model = self._supplier.reporter, self._model()
        wants_capture = uses_cuda_graphs(self._supplier.options.mode)
        offloaded = wants_capture and model is not None and is_offloaded(model)
        output, way, was_checked = graph.runner(call, capture=wants_capture and not offloaded)
        reporter.add(compiled_calls=1, checks=was_checked, **({way: 1} if wants_capture else {}))
        if wants_capture and way == "uncaptured_calls" and call.device.type == "cuda":
            reason = "its weights are offloaded" if offloaded else graph.runner.why_uncaptured
            message = f"{self._kind} runs compiled, without a CUDA graph: {reason}"
            reporter.warn_once(message, message)
        return output

    def _explain(self, error: WarmpipeError, call: Call | None) -> bool:
        """Says why a call has no graph, and whether one could serve it.

        Raises unless it may run eagerly.
        """
        if isinstance(error, BadCall):
            return False  # The module's own code will say why.
        policy, kind = self._supplier.options.on_miss, self._kind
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
        return not isinstance(error, CompileError)

    def _for_user(self, error: WarmpipeError) -> WarmpipeError:
        if not isinstance(error, CompileError):
            return copy.copy(error)
        message = f"{self._kind} can't be compiled: {with_advice(error)}"
        if isinstance(error, ModelFault) and error.try_blocks and self._repeated():
            message += " regional=True compiles its repeated blocks alone."
        return CompileError(message)

    def _serve_blocks(self) -> bool:
        """Has the repeated blocks served on their own. Returns whether there are any."""
        self._blocks = self._blocks or [
            ServedComponent(block, self._origin, self._supplier, self._on_request)
            for block in self._repeated()
        ]
        return bool(self._blocks)

    def _repeated(self) -> list[Component]:
        component = self.component
        return repeated_blocks(component) if component else []

    def _run_around_blocks(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        call = None
        with contextlib.suppress(Exception):
            call = self._observe(forward, args, kwargs) if warmup.current() else None
        return self._once_in_rehearsal(call, lambda: forward(*args, **kwargs))

    def _once_in_rehearsal(self, call: Call | None, run: Callable[[], Any]) -> Any:
        """Spares a rehearsal the repeats of an eager call. A VAE may keep state between calls."""
        rehearsal = warmup.current()
        if rehearsal and call and not self._is_vae_half:
            return rehearsal.once((self, call.identity), run)
        return run()
