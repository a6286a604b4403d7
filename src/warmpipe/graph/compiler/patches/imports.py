"""Patches, for the compiler child, that shorten the import of torch and Inductor."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jinja2


class _LazyTemplate:
    """A Jinja template that is compiled when it is first used."""

    def __init__(self, make: Callable[[], jinja2.Template]) -> None:
        self._template = functools.cache(make)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._template(), name)


def shorten() -> None:
    """Must come before torch is imported."""
    # Inductor compiles dozens of templates, of which only a tuned graph needs any.
    environment: Any = jinja2.Environment
    from_string = environment.from_string
    environment.from_string = lambda *args, **kwargs: _LazyTemplate(
        functools.partial(from_string, *args, **kwargs)
    )
    # Each operator notes its file and line. Fetching that line's text goes through all modules.
    frames: Any = inspect
    describe = inspect.getframeinfo
    frames.getframeinfo = lambda frame, context=0: describe(frame, context)
