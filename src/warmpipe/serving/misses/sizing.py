"""Decides which sizes a call's graph should serve, and asks for fewer where that has failed."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from warmpipe.errors import Difference
from warmpipe.graph.call import Call, Signature
from warmpipe.graph.errors import DynamicFault, ModelFault, RangeNotCovered
from warmpipe.integrations import sizes
from warmpipe.integrations.components import Component
from warmpipe.keys import ranges
from warmpipe.keys.key import Key, Request
from warmpipe.keys.manifest import Sizes
from warmpipe.keys.ranges import Needed
from warmpipe.serving.misses import warmup
from warmpipe.serving.options import AttachOptions


class Wanted(NamedTuple):
    """The kind of graph that a call should get."""

    request: Request
    signature: Signature
    dynamic: bool
    needed: Needed
    """The further sizes that the graph must serve."""

    def gaps(self, key: Key) -> list[Difference]:
        """The needed sizes that a graph lacks, although it serves this call."""
        return ranges.gaps(key.call, self.request.variables, self.needed)


class Sizing:
    """One attachment's `dynamic` option, and what its builds have shown. It holds no module."""

    def __init__(self, options: AttachOptions) -> None:
        dynamic = ranges.parse_dynamic(options.dynamic)
        self._is_dynamic = bool(dynamic)
        self._stated = dynamic if isinstance(dynamic, dict) else {}
        self._ahead_of_time = options.ahead_of_time
        self._only_fastest = options.only_fastest
        self._target: Callable[[], Any] = lambda: None
        self._kinds: set[str] = set()
        self.needing_exact: set[Signature] = set()
        """The calls for which a dynamic graph failed, or was wrong."""
        # These two hold the folder of the dynamic graph, which stands for a call at any size.
        self._never_dynamic: set[str] = set()
        self._ranges_failed: set[str] = set()

    def follow(self, target: Any, components: Sequence[Component]) -> None:
        self._target = weakref.ref(target)
        self._kinds = {component.kind for component in components}

    def is_whole(self, key: Key) -> bool:
        """Whether the key is that of a component, and not of a part."""
        return key.model.component in self._kinds

    def is_of_pipeline(self) -> bool:
        return hasattr(type(self._target()), "components")

    def shown(self, key: Key) -> Sizes:
        """The sizes that a call's graph is for, in the user's terms."""
        return sizes.shown(self._target(), key, is_whole=self.is_whole(key))

    def wanted(self, call: Call) -> Wanted:
        """The graph to build. A VAE's tiles come in up to nine sizes, so theirs is dynamic."""
        request, target = call.request, self._target()
        is_dynamic = self._is_dynamic or sizes.is_tiling(target, request.key.model.component)
        if not is_dynamic or call.signature in self.needing_exact:
            return Wanted(request, call.signature, False, {})
        folder = _dynamic_folder(request)
        needed = sizes.needed(
            self._stated, target, request.key, is_whole=self.is_whole(request.key)
        )
        if not (self._ahead_of_time or warmup.current()):
            # A user's request is served as well as it can be, also outside the ranges.
            values = {} if folder in self._ranges_failed else request.variables
            needed = {name: them for name, them in needed.items() if values.get(name) in them}
        dynamic = bool(needed) or folder not in self._never_dynamic
        return Wanted(request, call.signature, dynamic, needed)

    def folders(self, call: Call) -> list[str]:
        """Where to look for the call's graph. Ahead of time, only the kind asked for will do."""
        request, strict = call.request, self._ahead_of_time
        folders = partial(request.folders, only_own_mode=strict, only_fastest=self._only_fastest)
        if call.signature in self.needing_exact:
            dynamic = request.folders(only_dynamic=True)
            return [each for each in folders() if each not in dynamic]
        return folders(only_dynamic=strict and self._is_dynamic)

    def learn(self, wanted: Wanted, error: BaseException) -> None:
        """Spares the calls of other sizes a build that would fail as this one did."""
        folder = _dynamic_folder(wanted.request)
        if isinstance(error, RangeNotCovered):
            self._ranges_failed.add(folder)
        elif isinstance(error, DynamicFault):
            self.needing_exact.add(wanted.signature)
            if isinstance(error.__cause__, ModelFault):
                self._never_dynamic.add(folder)


def _dynamic_folder(request: Request) -> str:
    return request.general_key(dynamic=True).slot_folder(dynamic=True)
