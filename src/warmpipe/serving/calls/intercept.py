"""Sends a module's calls to a handler, even if other code replaces its `forward` later.

Nothing here holds the module, so that dropping it frees its weights at once.
"""

import copy
import functools
import gc
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from warmpipe.graph.fingerprint import bytecode
from warmpipe.graph.fingerprint.passthrough import Forward, Transparent, is_bypassed, patched
from warmpipe.graph.torch_compat import internals
from warmpipe.integrations.hooks import forward_place

Handler = Callable[[torch.nn.Module, Forward, tuple[Any, ...], dict[str, Any]], Any]

_MAX_OBJECTS_SEARCHED = 10_000

_routers: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[CallRouter]]" = (
    weakref.WeakKeyDictionary()
)


class Interceptor(Transparent):
    """Takes the place of a `forward`, and hands each call to a handler along with that."""

    # No `__dict__`: `functools.wraps` would copy it into other people's wrappers.
    __slots__ = ("__weakref__", "_module", "_remains", "handler", "patch")

    def __init__(self, module: torch.nn.Module, patch: Forward | None, handler: Handler) -> None:
        self._module: Callable[[], torch.nn.Module | None] = weakref.ref(module)
        self._remains = type(module), vars(module)
        self.patch = patch
        """The `forward` that the instance had before, or `None` if it had only its class's."""
        self.handler: Handler | None = handler

    @property
    def __self__(self) -> torch.nn.Module:
        """The module. If someone kept only its `forward`, it is rebuilt from its attributes."""
        module = self._module()
        if module is None:
            cls, attributes = self._remains
            module = revived = object.__new__(cls)
            object.__setattr__(revived, "__dict__", attributes)
            self._module = lambda: revived
        return module

    @property
    def __wrapped__(self) -> Forward:
        return patched(self.__self__, self.patch)

    @property
    def __name__(self) -> str:
        return "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._handle)(args, kwargs)
        return self._handle(args, kwargs)

    def _handle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.handler is None or is_bypassed():
            return self.__wrapped__(*args, **kwargs)
        return self.handler(self.__self__, self.__wrapped__, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)


class CallRouter:
    """Keeps an interceptor on a module, and sends its calls to the newest handler."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module, lambda _: self._let_go())
        self._attributes = vars(module)
        self._handlers: list[Handler] = []
        self._interceptors: weakref.WeakSet[Interceptor] = weakref.WeakSet()
        self._last_seen: object = None

    @classmethod
    def of(cls, module: torch.nn.Module) -> "CallRouter":
        known = _routers.get(module)
        router = (known() if known else None) or cls(module)
        _routers[module] = weakref.ref(router)
        return router

    def add(self, handler: Handler) -> None:
        if not self._handlers:
            self._intercept()
            self._attributes[internals.CALL_SLOT] = self
            self._attributes.setdefault(internals.STATE_SLOT, self._plain_state)
        self._handlers.append(handler)

    def remove(self, handler: Handler) -> None:
        self._handlers.remove(handler)
        if self._handlers:
            return
        self._withdraw(self._attributes, own=True)
        for interceptor in self._interceptors:
            interceptor.handler = None  # One that is inside a user's wrapper now passes calls on.
        self._interceptors.clear()
        self._last_seen = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module with its hooks, first noticing a replaced or deleted `forward`."""
        module = self._module()
        if not torch.compiler.is_dynamo_compiling():
            # A copy of the module's `__dict__`, as `DataParallel` makes, brings its calls here.
            caller = sys._getframe(1).f_locals.get("self")
            if caller is not module and isinstance(caller, torch.nn.Module):
                self._withdraw(vars(caller))
                return caller(*args, **kwargs)
            current = dict.get(*forward_place(self._attributes))
            if current is not self._last_seen:
                self._last_seen = current
                if current is None or not self._wraps_interceptor(current):
                    self._intercept()
        assert module is not None
        return internals.call_with_hooks(module, *args, **kwargs)

    def _plain_state(self) -> object:
        """The module's state for a copy, without the interceptor, which would run the original."""
        module = self._module()
        cls: Any = type(module)
        state = cls.__getstate__(module)
        if isinstance(state, dict):
            self._withdraw(state := dict(state))
        return state

    def _withdraw(self, attributes: dict[str, Any], *, own: bool = False) -> None:
        """Removes warmpipe's entries from the module's attributes, or from a copy of them."""
        if attributes.get(internals.CALL_SLOT) is self:
            del attributes[internals.CALL_SLOT]
        if attributes.get(internals.STATE_SLOT) == self._plain_state:
            del attributes[internals.STATE_SLOT]
        holder, name = forward_place(attributes)
        if holder is not attributes and not own:
            return  # A copy shares the hooks with the module.
        while isinstance(found := holder.get(name), Interceptor):
            if found.patch is None and name == "forward" and holder is attributes:
                del holder[name]
            else:
                holder[name] = found.__wrapped__

    def _let_go(self) -> None:
        """Breaks the cycles through the attributes of a module that is being freed."""
        attributes, self._attributes, self._last_seen = self._attributes, {}, None
        self._withdraw(attributes)

    def _wraps_interceptor(self, forward: Forward) -> bool:
        """Whether another's `forward` calls one of our interceptors, judged by its code's names.

        In doubt, the answer is no. A second interceptor is harmless, but with none the calls would
        silently run eagerly.
        """
        found: list[object] = [forward]
        module, seen = self._module(), set()
        for value in found:
            if any(value is interceptor for interceptor in self._interceptors):
                return True
            if id(value) in seen or len(found) > _MAX_OBJECTS_SEARCHED:
                continue
            seen.add(id(value))
            if isinstance(value, types.FunctionType):
                names = bytecode.names(value.__code__) - {"forward"}
                for namespace in (value.__globals__, self._attributes):
                    found += map(namespace.get, names)
                found += gc.get_referents(
                    value.__closure__, value.__defaults__, value.__kwdefaults__
                )
            elif isinstance(value, Interceptor):
                found.append(value.patch)
            elif not (value is module or isinstance(value, type | types.ModuleType | torch.Tensor)):
                found += gc.get_referents(value)
        return False

    def _intercept(self) -> None:
        module, (holder, name) = self._module(), forward_place(self._attributes)
        assert module is not None
        interceptor = Interceptor(module, holder.get(name), self._handle)
        self._interceptors.add(interceptor)
        holder[name] = self._last_seen = interceptor

    def _handle(
        self,
        module: torch.nn.Module,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        for handler in self._handlers[-1:]:
            return handler(module, forward, args, kwargs)
        return forward(*args, **kwargs)  # Another thread has just detached.
