"""The stand-in for a module's `forward`, which fingerprints and copies see through."""

import contextlib
import copy
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

Forward = Callable[..., Any]
Handler = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]

_thread = threading.local()


class Interceptor:
    """Hands each call, with the `forward` that it replaced, to a handler."""

    # No `__dict__`: `functools.wraps` would copy it into other people's wrappers.
    __slots__ = ("handler", "module", "patch")

    def __init__(self, module: torch.nn.Module, patch: Forward | None, handler: Handler) -> None:
        self.module = module
        self.patch = patch
        """What the instance had in this place, or `None` where the class's method applies."""
        self.handler: Handler | None = handler

    @property
    def __wrapped__(self) -> Forward:
        return self.patch or class_forward(self.module)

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


def class_forward(module: torch.nn.Module) -> Forward:
    return types.MethodType(type(module).forward, module)


def is_class_forward(value: object, module: torch.nn.Module) -> bool:
    return (
        isinstance(value, types.MethodType)
        and value.__self__ is module
        and value.__func__ is type(module).forward
    )


def see_through(value: Any) -> Any:
    while type(value) is Interceptor:
        value = value.__wrapped__
    return value


def forward_slot(module: torch.nn.Module) -> str:
    """The attribute that holds the module's own `forward`, inside accelerate's placement hook."""
    attributes = vars(module)
    return (
        "_old_forward" if "_hf_hook" in attributes and "_old_forward" in attributes else "forward"
    )


def own_forward(module: torch.nn.Module) -> Forward:
    forward: Forward = see_through(getattr(module, forward_slot(module)))
    return forward


def is_bypassed() -> bool:
    return getattr(_thread, "bypassed", False)


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """In this thread, every module runs its own code."""
    before, _thread.bypassed = is_bypassed(), True
    try:
        yield
    finally:
        _thread.bypassed = before
