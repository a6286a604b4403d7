"""Patches torch, and raises an error if a new version of torch no longer fits a patch."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from warmpipe.errors import CompileError

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIABLE = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Patch:
    """Replaces one attribute. Raises `CompileError` if it is missing or has other parameters."""

    def __init__(self, owner: object, name: str, replacement: object) -> None:
        self._owner, self._name = owner, name
        self._own = vars(owner).get(name, ...)
        self.calls = 0
        _require_same_parameters(owner, name, original(owner, name), replacement)
        setattr(owner, name, replacement)

    @classmethod
    def counted(cls, owner: object, name: str, function: Callable[..., Any]) -> "Patch":
        """Makes a patch that counts its calls, so `require_called` can prove that it ran."""

        @functools.wraps(function)
        def counting(*args: Any, **kwargs: Any) -> Any:
            patch.calls += 1
            return function(*args, **kwargs)

        patch = cls(owner, name, counting)
        return patch

    def require_called(self) -> None:
        if not self.calls:
            refuse(f"does not call {_label(self._owner, self._name)}")

    def undo(self) -> None:
        if self._own is ...:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)


def for_speed(owner: object, name: str, make: Callable[[Any], object]) -> bool:
    """Applies an optional patch, `make(target)`, that only saves time. Returns whether it fit."""
    try:
        Patch(owner, name, make(original(owner, name)))
    except CompileError:
        return False
    return True


def original(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        refuse(f"has no {_label(owner, name)}")
    return getattr(owner, name)


def refuse(finding: str) -> NoReturn:
    raise CompileError(
        f"torch {torch.__version__} {finding}, so warmpipe can't make sure of right results. "
        "Use a version of torch that warmpipe is tested with."
    )


def _require_same_parameters(owner: object, name: str, old: Any, new: Any) -> None:
    """Refuses a replacement unless it names its parameters as torch does, or takes `*args`."""
    new = getattr(new, "__func__", new)
    if not (inspect.isfunction(getattr(old, "__wrapped__", old)) and inspect.isfunction(new)):
        return
    theirs, ours = ([*inspect.signature(f).parameters.values()] for f in (old, new))
    if any(parameter.kind in _VARIABLE for parameter in theirs):
        return
    named, wanted = [p.name for p in ours if p.kind in _POSITIONAL], [p.name for p in theirs]
    takes_more = any(parameter.kind in _VARIABLE for parameter in ours)
    if named != (wanted[: len(named)] if takes_more else wanted):
        refuse(f"has {_label(owner, name)}({', '.join(wanted)}), not ({', '.join(named)})")


def _label(owner: object, name: str) -> str:
    return f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
