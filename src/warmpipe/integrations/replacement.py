"""Notices `pipe.vae = other`, for which diffusers has no hook."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

_listeners: weakref.WeakKeyDictionary[Any, list[Callable[[], None]]] = weakref.WeakKeyDictionary()


def listen(pipeline: Any, listener: Callable[[], None]) -> None:
    """The listener must not hold the pipeline."""
    base = getattr(sys.modules.get("diffusers.pipelines.pipeline_utils"), "DiffusionPipeline", None)
    if base and isinstance(pipeline, base):
        _observe_assignments(base)
        _listeners.setdefault(pipeline, []).append(listener)


def stop_listening(pipeline: Any, listener: Callable[[], None]) -> None:
    if listener in _listeners.get(pipeline, ()):
        _listeners[pipeline].remove(listener)


@functools.cache
def _observe_assignments(base: Any) -> None:
    assign = base.__setattr__

    @functools.wraps(assign)
    def assign_and_tell(pipeline: Any, name: str, value: Any) -> None:
        before = vars(pipeline).get(name)
        assign(pipeline, name, value)
        if isinstance(value, torch.nn.Module) or isinstance(before, torch.nn.Module):
            for listener in list(_listeners.get(pipeline, ())):
                listener()

    base.__setattr__ = assign_and_tell
