"""Decides for which sizes a call's graph is to be good, and asks for less where that fails."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from warmpipe.errors import Difference
from warmpipe.graph.errors import DynamicFault, ModelFault, RangeNotCovered
from warmpipe.integrations import sizes
from warmpipe.integrations.components import Component
from warmpipe.keys import ranges
from warmpipe.keys.key import Key, Request
from warmpipe.keys.ranges import Needed
from warmpipe.serving import warmup
from warmpipe.serving.options import AttachOptions


class Wanted(NamedTuple):
    """The kind of graph that a request should get."""

    request: Request
    dynamic: bool
    needed: Needed

    def gaps(self, key: Key) -> list[Difference]:
        """Why a graph that serves the request is not enough, if it isn't."""
        return ranges.gaps(key.call, self.request.variables, self.needed)


class Sizing:
    """One attachment's wishes about sizes, and what its builds have shown. It holds no module."""

    def __init__(self, options: AttachOptions) -> None:
        dynamic = ranges.parse_dynamic(options.dynamic)
        self._is_dynamic = bool(dynamic)
        self._stated = dynamic if isinstance(dynamic, dict) else {}
        self._ahead_of_time = options.ahead_of_time
        self._target: Callable[[], Any] = lambda: None
        self._kinds: set[str] = set()
        # By the folder of the dynamic graph, which stands for a call at any size.
        self._only_exact: set[str] = set()
        self._out_of_reach: set[str] = set()

    def follow(self, target: Any, components: Sequence[Component]) -> None:
        """Raises `UsageError` if a range is for an argument that none of the components has."""
        sizes.require_inputs(self._stated, components)
        self._target = weakref.ref(target)
        self._kinds = {component.kind for component in components}

    def is_whole(self, key: Key) -> bool:
        """Whether the key is that of a component, and not of a part."""
        return key.model.component in self._kinds

    def wanted(self, request: Request, *, exact: bool = False) -> Wanted:
        """A VAE's tiles come in up to nine sizes, so it gets a dynamic graph unasked."""
        target, kind = self._target(), request.key.model.component
        if exact or not (self._is_dynamic or sizes.is_tiling(target, kind)):
            return Wanted(request, False, {})
        folder = request.key.slot_folder(dynamic=True)
        needed = sizes.needed(
            self._stated, target, request.key, is_whole=self.is_whole(request.key)
        )
        if not (self._ahead_of_time or warmup.current()):
            # A user's request is served as well as it can be, also outside the ranges.
            values = {} if folder in self._out_of_reach else request.variables
            needed = {name: them for name, them in needed.items() if values.get(name) in them}
        return Wanted(request, bool(needed) or folder not in self._only_exact, needed)

    @contextlib.contextmanager
    def learning(self, wanted: Wanted) -> Iterator[None]:
        """Spares the calls of other sizes a build that would fail as this one does."""
        try:
            yield
        except RangeNotCovered:
            self._out_of_reach.add(wanted.request.key.slot_folder(dynamic=True))
            raise
        except DynamicFault as fault:
            if isinstance(fault.__cause__, ModelFault):
                self._only_exact.add(wanted.request.key.slot_folder(dynamic=True))
            raise
