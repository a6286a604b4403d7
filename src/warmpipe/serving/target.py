"""Serves the components of one pipeline or module, and follows when one is replaced."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from warmpipe.errors import UsageError
from warmpipe.integrations import components, modular, replacement, sizes
from warmpipe.integrations.components import Component
from warmpipe.integrations.origin import Origin, origin_of
from warmpipe.integrations.recording import watching
from warmpipe.lookup import Caches
from warmpipe.serving import automatic, prefetch
from warmpipe.serving.calls.component import ServedComponent
from warmpipe.serving.calls.recording import Recorder
from warmpipe.serving.calls.report import ComponentReport
from warmpipe.serving.channels_last import ChannelsLast
from warmpipe.serving.misses import warmup
from warmpipe.serving.misses.resolve import Resolver
from warmpipe.serving.misses.scheduler import Scheduler
from warmpipe.serving.options import AttachOptions


class AttachedTarget:
    """A pipeline or module whose components are served.

    The modules keep this object alive, and it does not keep them alive.
    """

    def __init__(self, target: Any, caches: Caches, options: AttachOptions) -> None:
        found = components.find(target, options.components)
        if not (found or modular.awaited(target)):
            raise UsageError(
                f"{type(target).__name__} has no denoiser or VAE that warmpipe knows of. "
                "Name what to compile with components=[...]."
            )
        for component in found:
            components.refuse_compiled(component)
        caches.store.check_access()
        self.resolver = Resolver(caches, options)
        if not modular.awaited(target):
            sizes.require_inputs(options.dynamic, found)
        self.on_request: Callable[[], None] = lambda: None
        self.is_closed = False
        self._target = weakref.ref(target)
        self._options = options
        self._served: weakref.WeakSet[ServedComponent] = weakref.WeakSet()
        self._channels_last = ChannelsLast()
        self._recorder = Recorder(caches, options)
        automatic.note(self)
        self._serve(target, found)
        replacement.listen(target, self._follow_replacement)
        is_pipeline = callable(target) and not isinstance(target, torch.nn.Module)
        if is_pipeline and self._recorder.is_needed:
            watching.watch(target, self._recorder)

    def warm(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Rehearses the call, and repeats that for as long as it leaves builds running."""
        with Scheduler(self._options.jobs) as scheduler:
            while True:
                rehearsal = warmup.Rehearsal(collects_problems=False, scheduler=scheduler)
                try:
                    self.rehearse(rehearsal, args, kwargs)
                except Exception:
                    if not rehearsal.is_unfinished:
                        raise
                if not rehearsal.is_unfinished:
                    return
                scheduler.wait()

    def rehearse(
        self, rehearsal: warmup.Rehearsal, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        target = self._target()
        if target is None or self.is_closed:
            raise UsageError("this attachment was detached, or its target is gone. Attach again.")
        with warmup.rehearsing(rehearsal, (args, kwargs)), sizes.calling(target, args, kwargs):
            target(*args, **kwargs)

    def report(self) -> list[ComponentReport]:
        served = ((each, each.component) for each in self._served)
        reports = (each.report(component) for each, component in served if component)
        return sorted(reports, key=lambda report: report.name)

    def close(self) -> None:
        self.is_closed = True
        if (target := self._target()) is not None:
            replacement.stop_listening(target, self._follow_replacement)
            if self._recorder.is_needed:
                watching.stop_watching(target, self._recorder)
        self._serve(None, [])
        self.resolver.close()
        self._channels_last.undo()

    def _serve(self, target: Any, wanted: list[Component]) -> None:
        for served in list(self._served):
            if served.component not in wanted:
                self._served.remove(served)
                served.close()
        if wanted:
            self.resolver.sizing.follow(target, wanted)
        present = [served.component for served in self._served]
        origins: dict[int, Origin] = {}
        for component in (component for component in wanted if component not in present):
            model = component.model
            if id(model) not in origins:
                origins[id(model)] = origin_of(model, self._options.revision, target)
            if self._options.channels_last:
                self._channels_last.convert(component.module)
            self._served.add(
                ServedComponent(
                    component, origins[id(model)], self.resolver, lambda: self.on_request()
                )
            )
        if origins:
            prefetch.start(self.resolver.caches, (origin.name for origin in origins.values()))

    def _follow_replacement(self) -> None:
        target, names = self._target(), self._options.components
        wanted = []
        for chosen in [None] if names is None else [[name] for name in names]:
            with contextlib.suppress(UsageError):  # That component was set to `None`.
                wanted += components.find(target, chosen)
        for component in list(wanted):
            try:
                components.refuse_compiled(component)
            except UsageError as error:
                self.resolver.reporter.warn_once(str(error))
                wanted.remove(component)
        self._serve(target, wanted)
