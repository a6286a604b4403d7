"""Notices the calls of a pipeline, for which diffusers has no hook."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from warmpipe.system import forks

Watcher = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]
"""Takes the pipeline, the arguments and a function that makes the call. Returns the result."""

_watchers: weakref.WeakKeyDictionary[Any, list[Watcher]] = weakref.WeakKeyDictionary()
_wrappers: dict[Any, tuple[Any, bool]] = {}
"""By class, our wrapper around `__call__`, and whether the class only inherits that method."""
_lock = forks.ChildSafeLock()


def watch(pipeline: Any, watcher: Watcher) -> None:
    """Sends the calls through the newest watcher. A watcher must not refer to the pipeline."""
    with _lock():
        cls = type(pipeline)
        if cls not in _wrappers:
            _wrappers[cls] = _watched(cls.__call__), "__call__" not in vars(cls)
            cls.__call__ = _wrappers[cls][0]
        _watchers.setdefault(pipeline, []).append(watcher)


def stop_watching(pipeline: Any, watcher: Watcher) -> None:
    """Removes a watcher. A class's last one restores `__call__`, unless others have wrapped it."""
    with _lock():
        if watcher in _watchers.get(pipeline, ()):
            _watchers[pipeline].remove(watcher)
        watched = {type(each) for each, watchers in _watchers.items() if watchers}
        for cls, (wrapper, is_inherited) in [*_wrappers.items()]:
            if cls not in watched and vars(cls).get("__call__") is wrapper:
                cls.__call__ = _wrappers.pop(cls)[0].__wrapped__
                if is_inherited:
                    del cls.__call__


def _watched(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def watched_call(pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call(pipeline, *args, **kwargs)
        watchers = [*_watchers.get(pipeline, ())]  # Another thread may remove one.
        run = functools.partial(call, pipeline, *args, **kwargs)
        return watchers[-1](pipeline, args, kwargs, run) if watchers else run()

    return watched_call
