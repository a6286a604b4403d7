"""Gets a module's calls to a handler, whatever else is done to its `forward`."""

import weakref
from typing import Any

import torch

from warmpipe.graph import internals
from warmpipe.graph.interception import Forward, Handler, Interceptor, forward_slot
from warmpipe.graph.state.modules import leads_to_interceptor

_sites: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Site]]" = (
    weakref.WeakKeyDictionary()
)


class Site:
    """Kept alive by its module alone. The newest handler gets the calls."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._handlers: list[Handler] = []
        self._interceptors: list[Interceptor] = []
        self._last_seen: object = None

    @classmethod
    def of(cls, module: torch.nn.Module) -> "Site":
        known = _sites.get(module)
        site = (known() if known else None) or cls(module)
        _sites[module] = weakref.ref(site)
        return site

    def add(self, handler: Handler) -> None:
        if not self._handlers:
            self._intercept()
            vars(self._module)[internals.CALL_SLOT] = self
        self._handlers.append(handler)

    def remove(self, handler: Handler) -> None:
        self._handlers.remove(handler)
        if self._handlers:
            return
        attributes, slot = vars(self._module), forward_slot(self._module)
        if attributes.get(internals.CALL_SLOT) is self:
            del attributes[internals.CALL_SLOT]
        for interceptor in reversed(self._interceptors):
            interceptor.handler = None  # One that is inside a user's wrapper now passes calls on.
            if attributes.get(slot) is not interceptor:
                continue
            if interceptor.patch is None and slot == "forward":
                del attributes[slot]
            else:
                attributes[slot] = interceptor.__wrapped__
        self._interceptors.clear()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs before the module's hooks, to notice that `forward` was replaced or deleted."""
        if not torch.compiler.is_dynamo_compiling():
            current = vars(self._module).get(forward_slot(self._module))
            if current is not self._last_seen:
                self._last_seen = current
                if current is None or not leads_to_interceptor(current, self._module):
                    self._intercept()
        return internals.call_with_hooks(self._module, *args, **kwargs)

    def _intercept(self) -> None:
        attributes, slot = vars(self._module), forward_slot(self._module)
        interceptor = Interceptor(self._module, attributes.get(slot), self._handle)
        self._interceptors.append(interceptor)
        attributes[slot] = self._last_seen = interceptor

    def _handle(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for handler in self._handlers[-1:]:
            return handler(forward, args, kwargs)
        return forward(*args, **kwargs)  # Another thread has just detached.
