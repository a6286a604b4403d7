"""Tells this thread's writes to shared containers from those of other threads.

A trial or a trace must take back what the model's code wrote, and nothing else. So each line that
writes is watched: what changes in its target while that line runs is the model's doing.
"""

import collections
import contextlib
import dis
import functools
import inspect
import threading
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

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
"""Stands for a call among the names of a target, which may then be any container."""
_WRITING_FUNCTIONS = ("setattr", "delattr", "setitem", "heappush", "heappop", "insort", "shuffle")


class Change(NamedTuple):
    """A container or a class, and what it held at two times."""

    box: Any
    before: list[Any]
    after: list[Any]

    def undo(self) -> None:
        """Leaves what has been written since."""
        box, before, after = self
        if isinstance(box, dict | type):
            old, new = (dict(zip(each[::2], each[1::2], strict=True)) for each in (before, after))
            for key in (
                key for key in {**old, **new} if old.get(key, ...) is not new.get(key, ...)
            ):
                put_back(box, key, old)
        elif isinstance(box, set):
            box.symmetric_difference_update({*before} ^ {*after})
        elif are_same(before, after[: len(before)]) and are_same(after, [*box][: len(after)]):
            for _ in after[len(before) :]:
                del box[len(before)]
        else:
            box.clear()
            box.extend(before)


def contents(box: Any) -> list[Any]:
    if isinstance(box, Mapping | type):
        items = [*(vars(box) if isinstance(box, type) else box).items()]
        return [part for item in items for part in item]
    return list(box)


def are_same(one: list[Any], other: list[Any]) -> bool:
    return [*map(id, one)] == [*map(id, other)]


def put_back(box: Any, key: Any, saved: Mapping[Any, Any]) -> None:
    """Bypasses a subclass's `__setitem__`, which may refuse or do more."""
    base: Any = collections.OrderedDict if isinstance(box, collections.OrderedDict) else dict
    if isinstance(box, type):
        setattr(box, key, saved[key]) if key in saved else delattr(box, key)
    elif key in saved:
        base.__setitem__(box, key, saved[key])
    else:
        base.pop(box, key, None)


def has_other_threads() -> bool:
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return any(not each.name.startswith("warmpipe-") for each in others)


class OwnWrites:
    """This thread's changes to some containers and classes."""

    def __init__(self, boxes: Iterable[Any]) -> None:
        self._boxes = {id(box): box for box in boxes}
        self._running: dict[types.FrameType, list[tuple[Any, list[Any]]]] = {}
        self.changes: list[Change] = []

    def watched(self) -> contextlib.AbstractContextManager[None]:
        return watching(self._enter) if self._boxes else contextlib.nullcontext()

    def _enter(self, frame: types.FrameType, event: str, _: object) -> Any:
        is_models = package_of(frame.f_globals.get("__name__")) not in (
            "torch",
            "warmpipe",
            "sympy",
        )
        return self._see if is_models and _targets(frame.f_code) else None

    def _see(self, frame: types.FrameType, event: str, _: object) -> Any:
        for box, before in self._running.pop(frame, ()):
            if not are_same(before, after := contents(box)):
                self.changes.append(Change(box, before, after))
        if event == "line" and (names := _targets(frame.f_code).get(frame.f_lineno)):
            self._running[frame] = [(box, contents(box)) for box in self._reached(frame, names)]
        return self._see

    def _reached(self, frame: types.FrameType, names: list[str]) -> Iterator[Any]:
        """The boxes that these names lead to, as variables and as attributes, and those inside."""
        if _UNKNOWN in names:
            yield from self._boxes.values()
            return
        found = [frame.f_locals.get(name, frame.f_globals.get(name)) for name in names]
        seen: set[int] = set()
        for value in found:
            if id(value) in seen:
                continue
            seen.add(id(value))
            found += [inspect.getattr_static(value, name, None) for name in names]
            found += [type(value)] if "__class__" in names else []
            is_class = issubclass(type(value), type)
            for box in (value, None if is_class else getattr(value, "__dict__", None)):
                if id(box) in self._boxes:
                    yield box
                    found += (item for item in contents(box) if id(item) in self._boxes)


@functools.lru_cache(maxsize=4096)
def _targets(code: types.CodeType) -> dict[int | None, list[str]]:
    """By line, the names in what it writes to. Those of `a.b[c] = d` all start where it does."""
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
