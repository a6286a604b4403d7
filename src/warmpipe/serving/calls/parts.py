"""The parts of a component, which are served while it runs in Python around them.

Every submodule that is worth a graph is intercepted. One that gets a graph calls none of those
inside it, so the graphs that run are those of the largest subtrees that can have one.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch

from warmpipe.graph.fingerprint.outline import outline
from warmpipe.graph.fingerprint.snapshot import Snapshot
from warmpipe.integrations.components import Component, parts_of
from warmpipe.system import forks


class Closable(Protocol):
    """What serves one part."""

    def close(self) -> None: ...


Served = TypeVar("Served", bound=Closable)


@dataclass
class Division:
    """One call of a component that is running in parts."""

    parts: object
    is_offloaded: bool
    has_graphs: bool = False
    """Whether a part ran in a graph, or would if the cache had it."""


_current = contextvars.ContextVar[Division | None]("division", default=None)


def current() -> Division | None:
    return _current.get()


@contextlib.contextmanager
def dividing(division: Division | None) -> Iterator[None]:
    """Has the parts served during this call. With `None`, none is."""
    token = _current.set(division)
    try:
        yield
    finally:
        _current.reset(token)


class Parts(Generic[Served]):
    """Keeps a component's parts intercepted, from when it first needs them. It holds none."""

    def __init__(self, root: torch.nn.Module, *, regional: bool) -> None:
        self.served: weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Served]] = (
            weakref.WeakKeyDictionary()
        )
        self._regional = regional
        self._outline: Snapshot | None = None
        self._lock = forks.ChildSafeLock()
        self._root = weakref.ref(root, lambda _: setattr(self, "_outline", None))

    def refresh(self, component: Component, serve: Callable[[Component], Served]) -> bool:
        """Follows changes to the module's tree. Returns whether there are any parts."""
        if self._outline is None or not self._outline.holds():
            with self._lock():
                found = parts_of(component, regional=self._regional)
                self._keep({part.module for part in found})
                for part in found:
                    if part.module not in self.served:
                        self.served[part.module] = weakref.ref(serve(part))
                self._outline = outline(component.module)
        return bool(self.served)

    def close(self) -> None:
        with self._lock():
            self._keep(set())
            self._outline = None

    def _keep(self, wanted: set[torch.nn.Module]) -> None:
        for module in {*self.served} - wanted:
            if served := self.served.pop(module)():
                served.close()
