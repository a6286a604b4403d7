"""Keeps a server on each component of one target, as components come and go."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from warmpipe.errors import UsageError
from warmpipe.pipeline import components, replacement, warming
from warmpipe.pipeline.components import Component
from warmpipe.pipeline.layout import ChannelsLast
from warmpipe.pipeline.options import Options
from warmpipe.pipeline.origin import Origin, origin_of
from warmpipe.pipeline.provider import Provider
from warmpipe.pipeline.reporting import Reporter
from warmpipe.pipeline.server import Context, Server
from warmpipe.resolver import Resolver


class Session:
    """The modules keep it alive, and it keeps nothing of theirs alive."""

    def __init__(self, target: Any, resolver: Resolver, options: Options) -> None:
        found = components.find(target, options.components)
        if not found:
            raise UsageError(
                f"{type(target).__name__} has no denoiser or VAE that warmpipe knows of. "
                "Name what to compile with components=[...]."
            )
        for component in found:
            components.refuse_compiled(component)
        resolver.store.check_access()
        self.reporter = Reporter()
        self.provider = Provider(resolver, options, self.reporter)
        self.on_request: Callable[[], None] = lambda: None
        self.is_closed = False
        self._target = weakref.ref(target)
        self._options = options
        self._context = Context(
            options, resolver.store, self.provider, self.reporter, lambda: self.on_request()
        )
        self._servers: weakref.WeakSet[Server] = weakref.WeakSet()
        self._layout = ChannelsLast()
        self._serve(target, found)
        replacement.listen(target, self._follow_replacement)

    def rehearse(
        self, rehearsal: warming.Rehearsal, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        target = self._target()
        if target is None or self.is_closed:
            raise UsageError("this attachment was detached, or its target is gone. Attach again.")
        with warming.rehearsing(rehearsal, (args, kwargs)):
            target(*args, **kwargs)

    def close(self) -> None:
        self.is_closed = True
        if (target := self._target()) is not None:
            replacement.stop_listening(target, self._follow_replacement)
        self._serve(None, [])
        self.provider.close()
        self._layout.undo()

    def _serve(self, target: Any, wanted: list[Component]) -> None:
        for server in list(self._servers):
            if server.component not in wanted:
                self._servers.remove(server)
                server.close()
        served = [server.component for server in self._servers]
        origins: dict[int, Origin] = {}
        for component in (component for component in wanted if component not in served):
            model = component.model
            if id(model) not in origins:
                origins[id(model)] = origin_of(model, self._options.revision, target)
            if self._options.channels_last:
                self._layout.convert(component.module)
            self._servers.add(Server(component, origins[id(model)], self._context))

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
                self.reporter.warn_once(str(error), str(error))
                wanted.remove(component)
        self._serve(target, wanted)
