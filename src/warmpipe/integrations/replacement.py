"""Notices `pipe.vae = other`, for which diffusers has no hook."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from warmpipe.system import forks

_listeners: weakref.WeakKeyDictionary[Any, list[Callable[[], None]]] = weakref.WeakKeyDictionary()
_observers: dict[Any, Any] = {}
"""By class, what stands in for its `__setattr__`."""
_lock = forks.ChildSafeLock()


def listen(pipeline: Any, listener: Callable[[], None]) -> None:
    """The listener must not hold the pipeline."""
    base = getattr(sys.modules.get("diffusers.pipelines.pipeline_utils"), "DiffusionPipeline", None)
    if base and isinstance(pipeline, base):
        with _lock():
            if base not in _observers:
                base.__setattr__ = _observers[base] = _observing(base.__setattr__)
            _listeners.setdefault(pipeline, []).append(listener)


def stop_listening(pipeline: Any, listener: Callable[[], None]) -> None:
    """After the last listener, the class is as it was, unless someone has wrapped it further."""
    with _lock():
        if listener in _listeners.get(pipeline, ()):
            _listeners[pipeline].remove(listener)
        for base, observer in [] if any(_listeners.values()) else [*_observers.items()]:
            if base.__setattr__ is observer:
                base.__setattr__ = _observers.pop(base).__wrapped__


def _observing(assign: Callable[[Any, str, Any], None]) -> Callable[[Any, str, Any], None]:
    @functools.wraps(assign)
    def assign_and_tell(pipeline: Any, name: str, value: Any) -> None:
        before = vars(pipeline).get(name)
        assign(pipeline, name, value)
        if isinstance(value, torch.nn.Module) or isinstance(before, torch.nn.Module):
            for listener in list(_listeners.get(pipeline, ())):
                listener()

    return assign_and_tell
