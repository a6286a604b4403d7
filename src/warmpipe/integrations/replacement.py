"""Notices `pipe.vae = other` and `update_components`, for which diffusers has no hook."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from warmpipe.integrations import modular
from warmpipe.system import forks

_listeners: weakref.WeakKeyDictionary[Any, list[Callable[[], None]]] = weakref.WeakKeyDictionary()
_observers: dict[Any, Any] = {}
"""Our wrapper around `__setattr__`, by the class that it is installed on."""
_lock = forks.ChildSafeLock()


def listen(pipeline: Any, listener: Callable[[], None]) -> None:
    """Calls the listener when a module is replaced. The listener must not refer to the pipeline."""
    base = getattr(sys.modules.get("diffusers.pipelines.pipeline_utils"), "DiffusionPipeline", None)
    base = modular.base_class() if modular.is_modular(pipeline) else base
    if base and isinstance(pipeline, base):
        with _lock():
            if base not in _observers:
                base.__setattr__ = _observers[base] = _observing(base.__setattr__)
            _listeners.setdefault(pipeline, []).append(listener)


def stop_listening(pipeline: Any, listener: Callable[[], None]) -> None:
    """Removes a listener. The last one restores `__setattr__`, unless others have wrapped it."""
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
