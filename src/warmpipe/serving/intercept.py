"""Gets a module's calls to a handler, whatever else is done to its `forward`."""

import copy
import functools
import gc
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from warmpipe.graph import internals
from warmpipe.graph.fingerprint import bytecode
from warmpipe.graph.passthrough import Forward, Transparent, is_bypassed
from warmpipe.integrations.offload import forward_attribute

Handler = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]

_MAX_OBJECTS_SEARCHED = 10_000

_routers: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[CallRouter]]" = (
    weakref.WeakKeyDictionary()
)


class Interceptor(Transparent):
    """Takes the place of a `forward`, and hands each call to a handler along with that."""

    # No `__dict__`: `functools.wraps` would copy it into other people's wrappers.
    __slots__ = ("handler", "module", "patch")

    def __init__(self, module: torch.nn.Module, patch: Forward | None, handler: Handler) -> None:
        self.module = module
        self.patch = patch
        """What the instance had in this place, or `None` where the class's method applies."""
        self.handler: Handler | None = handler

    @property
    def __wrapped__(self) -> Forward:
        return self.patch or types.MethodType(type(self.module).forward, self.module)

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
        return self.handler(self.__wrapped__, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)


class CallRouter:
    """Keeps an interceptor on a module, for the newest handler. Only the module keeps it alive."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._handlers: list[Handler] = []
        self._interceptors: list[Interceptor] = []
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
            vars(self._module)[internals.CALL_SLOT] = self
        self._handlers.append(handler)

    def remove(self, handler: Handler) -> None:
        self._handlers.remove(handler)
        if self._handlers:
            return
        attributes, name = vars(self._module), forward_attribute(self._module)
        if attributes.get(internals.CALL_SLOT) is self:
            del attributes[internals.CALL_SLOT]
        for interceptor in reversed(self._interceptors):
            interceptor.handler = None  # One that is inside a user's wrapper now passes calls on.
            if attributes.get(name) is not interceptor:
                continue
            if interceptor.patch is None and name == "forward":
                del attributes[name]
            else:
                attributes[name] = interceptor.__wrapped__
        self._interceptors.clear()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module with its hooks, first noticing a replaced or deleted `forward`."""
        if not torch.compiler.is_dynamo_compiling():
            current = vars(self._module).get(forward_attribute(self._module))
            if current is not self._last_seen:
                self._last_seen = current
                if current is None or not self._wraps_interceptor(current):
                    self._intercept()
        return internals.call_with_hooks(self._module, *args, **kwargs)

    def _wraps_interceptor(self, forward: Forward) -> bool:
        """Whether someone else's `forward` can reach one of ours, by what its code names.

        In doubt it does not: a second interceptor is harmless, and none means silent eager calls.
        """
        found: list[object] = [forward]
        module, seen = self._module, set()
        for value in found:
            if any(value is interceptor for interceptor in self._interceptors):
                return True
            if id(value) in seen or len(found) > _MAX_OBJECTS_SEARCHED:
                continue
            seen.add(id(value))
            if isinstance(value, types.FunctionType):
                names = bytecode.names(value.__code__) - {"forward"}
                for namespace in (value.__globals__, vars(module)):
                    found += map(namespace.get, names)
                found += gc.get_referents(
                    value.__closure__, value.__defaults__, value.__kwdefaults__
                )
            elif not (value is module or isinstance(value, type | types.ModuleType | torch.Tensor)):
                found += gc.get_referents(value)
        return False

    def _intercept(self) -> None:
        attributes, name = vars(self._module), forward_attribute(self._module)
        interceptor = Interceptor(self._module, attributes.get(name), self._handle)
        self._interceptors.append(interceptor)
        attributes[name] = self._last_seen = interceptor

    def _handle(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for handler in self._handlers[-1:]:
            return handler(forward, args, kwargs)
        return forward(*args, **kwargs)  # Another thread has just detached.
