"""Names a call's arguments, so that passing one by position or by keyword is the same call."""

import functools
import inspect
import types
from typing import Any

from warmpipe.graph.fingerprint.packages import (
    Packages,
    home_of,
)
from warmpipe.graph.fingerprint.passthrough import Forward, see_through

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Parameters:
    """The names and defaults of a `forward`'s parameters."""

    def __init__(self, forward: Forward, packages: Packages) -> None:
        try:
            # A user's wrapper may read its arguments in any way, whatever it claims to wrap.
            signature = inspect.signature(
                forward, follow_wrapped=_is_library_code(forward, packages)
            )
            parameters = list(signature.parameters.values())
        except (TypeError, ValueError):
            parameters = []
        self._positional = [p.name for p in parameters if p.kind in _POSITIONAL]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def names(self, count: int) -> list[str]:
        """The names of that many positional arguments."""
        extra = (f"args[{index}]" for index in range(len(self._positional), count))
        return [*self._positional[:count], *extra]

    def is_default(self, name: str, value: object) -> bool:
        singleton = value is None or isinstance(value, bool)
        return singleton and self._defaults.get(name, ...) is value


def _is_library_code(function: Any, packages: Packages) -> bool:
    """Whether every wrapper around the function is a library's."""
    function = see_through(function)
    if isinstance(function, functools.partial):
        return _is_library_code(function.func, packages)
    if isinstance(function, types.MethodType):
        return _is_library_code(function.__func__, packages)
    if not hasattr(function, "__wrapped__"):
        return True
    return (
        isinstance(function, types.FunctionType)
        and packages.is_library(home_of(function))
        and _is_library_code(getattr(function, "__wrapped__", None), packages)
    )
