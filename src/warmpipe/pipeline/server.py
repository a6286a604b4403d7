"""Answers one component's calls: with a graph, or visibly without one."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from warmpipe.errors import CacheMiss, CompileError, WarmpipeError
from warmpipe.graph.failures import ModelFault, Unsupported
from warmpipe.graph.interception import Forward
from warmpipe.graph.runner import Runner
from warmpipe.graph.state.call import Call, Observer
from warmpipe.graph.state.ecosystem import is_offloaded
from warmpipe.pipeline import warming
from warmpipe.pipeline.components import Component, repeated_blocks
from warmpipe.pipeline.options import Options
from warmpipe.pipeline.origin import Origin
from warmpipe.pipeline.provider import Pending, Provider
from warmpipe.pipeline.reporting import Reporter, with_advice
from warmpipe.pipeline.site import Site
from warmpipe.recipe import uses_cuda_graphs
from warmpipe.resolver import Found
from warmpipe.store import Store

used_entries: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Found]] = (
    weakref.WeakKeyDictionary()
)
"""The entries that have served each module, for `save_pipe`."""


@dataclass
class Context:
    """What the servers of one attachment share."""

    options: Options
    store: Store
    provider: Provider
    reporter: Reporter
    on_request: Callable[[], None]


class Server:
    def __init__(self, component: Component, origin: Origin, context: Context) -> None:
        self.component = component
        self._origin = origin
        self._context = context
        self._observer = Observer(component.module, context.options.mode)
        self._used = used_entries.setdefault(component.module, {})
        self._blocks: list[Server] = []
        self._site = Site.of(component.module)
        self._site.add(self)
        self._by_blocks = context.options.regional and self._serve_blocks()

    def close(self) -> None:
        for block in self._blocks:
            block.close()
        self._site.remove(self)

    def __call__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rehearsal = warming.current()
        if rehearsal is None:
            self._context.on_request()
        call, problem = None, None
        try:
            if rehearsal or not self._by_blocks:
                model = self._origin.model_key(self.component.kind, self.component.model)
                call = self._observer.observe(model, forward, args, kwargs)
            if call and not self._by_blocks:
                return self._compiled(call, rehearsal)
        except WarmpipeError as error:
            if not self._by_blocks:
                problem = error
                self._accept_eager(error, call, rehearsal)

        def eager() -> Any:
            if problem:
                self._context.reporter.add(eager_calls=1)
            return forward(*args, **kwargs)

        # A VAE may keep state between its calls, as may any module that could not be compiled.
        repeatable = not self.component.is_vae_half and not isinstance(problem, CompileError)
        return (
            rehearsal.once((self, call.identity), eager)
            if rehearsal and call and repeatable
            else eager()
        )

    def _compiled(self, call: Call, rehearsal: warming.Rehearsal | None) -> Any:
        if rehearsal and call.identity in rehearsal.problems:
            raise copy.copy(rehearsal.problems[call.identity])
        ready = self._context.provider.graph_for(call, self._origin.name, warming=bool(rehearsal))
        manifest = ready.entry.manifest
        self._used[manifest.id] = ready.entry

        def run() -> Any:
            return self._run(ready.runner, call)

        if rehearsal is None:
            return run()
        rehearsal.entries[manifest.id] = self.component.kind
        return rehearsal.once((manifest.id, call.signature), run)

    def _run(self, runner: Runner, call: Call) -> Any:
        reporter = self._context.reporter
        wants_capture = uses_cuda_graphs(self._context.options.mode)
        offloaded = is_offloaded(self.component.model)
        output, way = runner(call, capture=wants_capture and not offloaded)
        reporter.add(compiled_calls=1, **({way: 1} if wants_capture else {}))
        if wants_capture and way == "uncaptured_calls" and call.device.type == "cuda":
            reason = "its weights are offloaded" if offloaded else runner.why_uncaptured
            message = f"{self.component.kind} runs compiled, without a CUDA graph: {reason}"
            reporter.warn_once(message, message)
        return output

    def _accept_eager(
        self, error: WarmpipeError, call: Call | None, rehearsal: warming.Rehearsal | None
    ) -> None:
        """Raises unless the call may run eagerly."""
        policy, kind = self._context.options.on_miss, self.component.kind
        if rehearsal and rehearsal.collects_problems:
            topic = call.identity if call else (kind, str(error))
            rehearsal.problems.setdefault(topic, self._for_user(error))
        elif policy == "raise" or (rehearsal and policy != "eager"):
            raise self._for_user(error) from error.__cause__
        elif not isinstance(error, Pending):
            if isinstance(error, ModelFault) and error.try_blocks and self._serve_blocks():
                kind += ", but for its repeated blocks,"
            if self._context.reporter.warn_eager(kind, error):
                self._context.store.count("eager", reason=_short_reason(error))

    def _for_user(self, error: WarmpipeError) -> WarmpipeError:
        if not isinstance(error, CompileError):
            return copy.copy(error)
        message = f"{self.component.kind} can't be compiled: {with_advice(error)}"
        if isinstance(error, ModelFault) and error.try_blocks and repeated_blocks(self.component):
            message += " regional=True compiles its repeated blocks alone."
        return CompileError(message)

    def _serve_blocks(self) -> bool:
        if not self._blocks:
            blocks = repeated_blocks(self.component)
            self._blocks = [Server(block, self._origin, self._context) for block in blocks]
        return bool(self._blocks)


def _short_reason(error: WarmpipeError) -> str:
    reasons = {CacheMiss: "miss", Unsupported: "unsupported state", ModelFault: "model fault"}
    return next(
        (text for kind, text in reasons.items() if isinstance(error, kind)), "machine fault"
    )
