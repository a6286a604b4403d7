"""Tells this thread's writes to shared containers from those of other threads.

After a trial or a trace, what the model's code wrote must be undone, and nothing else. So a trace
hook watches each line that may write, and compares its target before and after that line.
"""

import collections
import contextlib
import dis
import functools
import inspect
import threading
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from warmpipe.graph.containers import Contents
from warmpipe.graph.eager.watching import watching
from warmpipe.graph.fingerprint.packages import package_of

_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_ATTR")
_ONLY_READING = frozenset(
    """get items keys values copy index count __getitem__ __contains__ __len__ union difference
    intersection issubset issuperset isdisjoint""".split()  # noqa: SIM905
)
_WRITING_METHODS = {*dir(list), *dir(set), *dir(collections.deque), *dir(collections.OrderedDict)}
_WRITING_METHODS -= _ONLY_READING
_ALSO_OF_TENSORS = ("add", "sort")
_CLASSES = {"dict", "list", "set", "type", "object", "super"}
_UNKNOWN = "()"
"""Marks a target that comes from a call, as in `f()[0] = 1`, and so may be any container."""
_WRITING_FUNCTIONS = ("setattr", "delattr", "setitem", "heappush", "heappop", "insort", "shuffle")


class Change(NamedTuple):
    """The contents of a container or class before and after a write."""

    before: Contents
    after: Contents


def has_other_threads() -> bool:
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return any(not each.name.startswith("warmpipe-") for each in others)


class WriteTracker:
    """Records the changes that this thread makes to some containers and classes."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._containers = {id(target): target for target in containers}
        self._running: dict[types.FrameType, list[Contents]] = {}
        self.changes: list[Change] = []

    def watched(self) -> contextlib.AbstractContextManager[None]:
        return watching(self._on_call) if self._containers else contextlib.nullcontext()

    def _on_call(self, frame: types.FrameType, event: str, _: object) -> Any:
        package = package_of(frame.f_globals.get("__name__"))
        is_model_code = package not in ("torch", "warmpipe", "sympy")
        return self._on_line if is_model_code and _written_names(frame.f_code) else None

    def _on_line(self, frame: types.FrameType, event: str, _: object) -> Any:
        for before in self._running.pop(frame, ()):
            after = before.now()
            if not before.is_same(after):
                self.changes.append(Change(before, after))
        if event == "line" and (names := _written_names(frame.f_code).get(frame.f_lineno)):
            self._running[frame] = [Contents(each) for each in self._reached(frame, names)]
        return self._on_line

    def _reached(self, frame: types.FrameType, names: list[str]) -> Iterator[Any]:
        """Yields the watched containers that these names reach, as variables or as attributes."""
        if _UNKNOWN in names:
            yield from self._containers.values()
            return
        found = [frame.f_locals.get(name, frame.f_globals.get(name)) for name in names]
        seen: set[int] = set()
        for value in found:
            if id(value) in seen:
                continue
            seen.add(id(value))
            found += [inspect.getattr_static(value, name, None) for name in names]
            if "__class__" in names:
                found.append(type(value))
            is_class = issubclass(type(value), type)
            for target in (value, None if is_class else getattr(value, "__dict__", None)):
                if id(target) in self._containers:
                    yield target
                    held = Contents(target).objects()
                    found += (item for item in held if id(item) in self._containers)


@functools.lru_cache(maxsize=4096)
def _written_names(code: types.CodeType) -> dict[int | None, list[str]]:
    """Maps each line to the names in what it writes to: `a.b[c] = d` gives `a` and `b`."""
    # The instructions that load `a`, `a.b` and `a.b[c]` all start at the same line and column.
    starts: dict[object, list[str]] = defaultdict(list)
    lines: dict[int | None, list[str]] = defaultdict(list)
    targets: dict[int | None, list[str]] = defaultdict(list)
    steps = [(step, step.positions or dis.Positions()) for step in dis.get_instructions(code)]
    for step, at in steps:
        loaded = step.argval if isinstance(step.argval, tuple) else [step.argval]
        if step.opname.startswith("LOAD_") and step.opcode not in dis.hasconst:
            for names in starts[at.lineno, at.col_offset], lines[at.lineno]:
                names += (name for name in loaded if isinstance(name, str))
        elif step.opname.startswith("CALL"):
            starts[at.lineno, at.col_offset].append(_UNKNOWN)
    for step, at in steps:
        is_in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        name = step.argval if step.opcode in dis.hasname else None
        chain = starts[at.lineno, at.col_offset]
        if step.opname in _STORES or is_in_place:
            targets[at.lineno] += chain
        elif name in _WRITING_FUNCTIONS or (name in _WRITING_METHODS and _CLASSES & {*chain[:1]}):
            targets[at.lineno] += [*lines[at.lineno], "__class__"]
        elif name in _WRITING_METHODS:
            before = chain[: chain.index(name)] if name in chain else chain
            targets[at.lineno] += (
                n for n in before if n != _UNKNOWN or name not in _ALSO_OF_TENSORS
            )
    return dict(targets)
