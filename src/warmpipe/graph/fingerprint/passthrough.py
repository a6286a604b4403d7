"""Wrappers of a module's `forward` that fingerprints, copies and traces see through."""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

Forward = Callable[..., Any]

_thread = threading.local()


class Transparent:
    """The base of a wrapper that computes what `__wrapped__` does, and so is no part of a key."""

    __slots__ = ()


def see_through(value: Any) -> Any:
    while issubclass(type(value), Transparent):
        value = value.__wrapped__
    return value


def is_class_forward(value: object, module: torch.nn.Module) -> bool:
    return (
        isinstance(value, types.MethodType)
        and value.__self__ is module
        and value.__func__ is type(module).forward
    )


def patch_of(forward: Forward, module: torch.nn.Module) -> Forward | None:
    """The `forward` to keep: `None` for the class's own, which would keep the module alive."""
    return None if is_class_forward(forward, module) else forward


def patched(module: torch.nn.Module, patch: Forward | None) -> Forward:
    """The reverse of `patch_of`: the `forward` to call."""
    return patch or types.MethodType(type(module).forward, module)


def is_bypassed() -> bool:
    return getattr(_thread, "bypassed", False)


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """Makes every such wrapper pass this thread's calls straight on."""
    before, _thread.bypassed = is_bypassed(), True
    try:
        yield
    finally:
        _thread.bypassed = before
