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

from warmpipe.graph.fingerprint.snapshot import Snapshot, outline
from warmpipe.integrations.components import Component, parts_of
from warmpipe.system import forks


class Closable(Protocol):
    """The `ServedComponent` of one part."""

    def close(self) -> None: ...


Served = TypeVar("Served", bound=Closable)


@dataclass
class PartsCall:
    """One call of a component that is running in parts."""

    parts: object
    is_offloaded: bool
    is_watched: bool
    """Whether a mode of torch was active from the start, and is not one of the model's own."""
    is_accounted_for: bool = False
    """Whether a part ran in a graph, or has said why it could not."""


current = contextvars.ContextVar[PartsCall | None]("call in parts", default=None)
"""Parts are served only inside a call of their own component."""


@contextlib.contextmanager
def within(call: PartsCall | None) -> Iterator[None]:
    token = current.set(call)
    try:
        yield
    finally:
        current.reset(token)


class Parts(Generic[Served]):
    """A component's parts, intercepted from when it first needs them. It keeps none alive."""

    def __init__(self, root: torch.nn.Module, *, regional: bool) -> None:
        self.served: weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Served]] = (
            weakref.WeakKeyDictionary()
        )
        self._regional = regional
        self._outline: Snapshot | None = None
        self._lock = forks.ChildSafeLock()
        self._root = weakref.ref(root, lambda _: setattr(self, "_outline", None))

    def refresh(self, component: Component, serve: Callable[[Component], Served]) -> None:
        """Intercepts the parts that the module has now."""
        if self._outline is None or not self._outline.holds():
            with self._lock():
                found = parts_of(component, regional=self._regional)
                self._keep({part.module for part in found})
                for part in found:
                    if part.module not in self.served:
                        self.served[part.module] = weakref.ref(serve(part))
                self._outline = outline(component.module)

    def close(self) -> None:
        with self._lock():
            self._keep(set())
            self._outline = None

    def _keep(self, wanted: set[torch.nn.Module]) -> None:
        for module in {*self.served} - wanted:
            if served := self.served.pop(module)():
                served.close()
