"""Records what an eager call reads outside its module and its arguments.

Python's trace hook sees each line that runs. Each global or class attribute that such a line names
becomes a reading (`fingerprint/readings.py`), such as `boost.SETTINGS`. If the call runs native
code that may read a file, the clock or hidden state, it gets no graph.
"""

import builtins
import contextlib
import functools
import gc
import os
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import numpy
import torch

from warmpipe.graph.call import Call
from warmpipe.graph.eager.lookups import Lookups, identity_asked
from warmpipe.graph.eager.shadow import Shadow, run_eagerly, side_effect
from warmpipe.graph.eager.watching import watching
from warmpipe.graph.errors import BadMoment, ModelFault, Unsupported
from warmpipe.graph.fingerprint import bytecode
from warmpipe.graph.fingerprint.literals import literal
from warmpipe.graph.fingerprint.packages import package_of
from warmpipe.graph.fingerprint.patches import MEMOIZED
from warmpipe.graph.fingerprint.readings import EVERYTHING, Readings, is_data, is_key
from warmpipe.graph.ranks import groups
from warmpipe.graph.torch_compat import internals
from warmpipe.keys.conditions import CODE, ENVIRONMENT, VALUE

# Native modules whose functions depend on nothing but their arguments.
_PURE = frozenset(
    """builtins math cmath itertools operator functools collections abc re sre contextvars thread
    sys warnings weakref struct heapq bisect json typing string types hashlib decimal unicodedata
    torch numpy msgspec""".split()  # noqa: SIM905
)
_NEVER_PURE = ("fromfile", "input", "eval", "exec", "globals")
# What these modules do, or call, never affects a result.
_REPORTING = ("logging", "warnings", "inspect", "traceback", "linecache")
_IMPORTING = ("importlib._bootstrap", "importlib._bootstrap_external")
_IGNORED = tuple(f"{name}." for name in (*_REPORTING, *_IMPORTING, *internals.COMPILER_MODULES))
_CONSTANTS = ("NotImplemented", "Ellipsis")
_TORCHS_LAYERS = ("torch.nn.", "torch.functional")
# These are skipped, as `torch.compile` patches them. The fingerprint covers what a call uses.
_TORCHS_BOOKKEEPING = ("torch.nn.modules.module", "torch.nn.modules.container")
_BY_COMPUTED_NAME = frozenset({"getattr", "hasattr", "vars", "__dict__"})
_ENVIRONMENT = type(os.environ)


class _Function(NamedTuple):
    """What was seen of one function during the run."""

    code: types.CodeType
    namespace: dict[str, Any]
    is_followed: bool
    lines: set[int | None]
    handled: dict[int, Any]
    """By id, the modules and classes among its locals, and the classes of its other locals."""
    texts: set[str]


class Reads:
    """Records what one eager run in this thread reads."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._packages = call.fingerprint.conventions.walker.packages
        self.uses_memoized = call.fingerprint.has_memoized_helper
        """Whether the call uses a memoized helper, whose cached values no reading covers."""
        self.read_of_groups: set[str] = set()
        self._ran: dict[tuple[int, int], _Function] = {}
        self._lookups = Lookups()
        self._variables: set[str] = set()
        self._code: defaultdict[str, set[str]] = defaultdict(set)
        self._values: set[str] = set()
        self._ignored_until: tuple[types.FrameType, str] | None = None
        """While ignored code runs, the frame and the event that mark its end."""
        self._is_collecting = False
        self._refusal: str | None = None

    @contextlib.contextmanager
    def watch_run(self) -> Iterator[None]:
        """Records the block. Raises `ModelFault` if it read something that can't be checked."""
        with self._without_finalizers(), watching(self._on_call, self._on_native):
            yield
        used = [(ran, bytecode.on_lines(ran.code, ran.lines)) for ran in self._ran.values()]
        for ran, read in used:
            self._lookups.unclear |= set() if ran.is_followed else read.names
        for ran, read in used:
            self._note_function(ran, read)
        self._ran.clear()
        self._lookups = Lookups()
        if self._refusal:
            raise ModelFault(f"it {self._refusal} while it runs, which a graph would not repeat")
        self._digests = self._read(Readings(self._packages))

    def stable_digests(self, shadow: Shadow) -> dict[str, int]:
        """Returns each reading's digest, or raises if one has changed since the recorded run."""
        own = self._call.fingerprint.readings
        own.forget()
        if (now := self._read(own)) == self._digests:
            return now
        run_eagerly(shadow.run)  # If it changes again, the call itself is the cause.
        for name, digest in self._read(Readings(self._packages)).items():
            if digest != now[name]:
                raise side_effect(f"the {name}")
        raise BadMoment("a setting was changed while the module was being traced")

    @contextlib.contextmanager
    def _without_finalizers(self) -> Iterator[None]:
        """Ignores the finalizers that a garbage collection runs, which are no part of the call."""
        thread = threading.get_ident()

        def note(of_phase: str, phase: str, _: object) -> None:
            if phase == of_phase and threading.get_ident() == thread:
                self._is_collecting = phase == "start"

        first, last = (functools.partial(note, phase) for phase in ("start", "stop"))
        gc.callbacks.insert(0, first)
        gc.callbacks.append(last)
        try:
            yield
        finally:
            gc.callbacks.remove(first)
            gc.callbacks.remove(last)

    def _read(self, readings: Readings) -> dict[str, int]:
        code = (f"{CODE}{home}:{' '.join(sorted(paths))}" for home, paths in self._code.items())
        names = [*code, *self._values, *(ENVIRONMENT + name for name in self._variables)]
        try:
            return {name: readings.read(name) for name in sorted(names)}
        except Unsupported as error:
            raise ModelFault(f"it reads what can't be checked: {error}") from None

    def _on_call(self, frame: types.FrameType, event: str, _: object) -> Any:
        if self._ignored_until or self._is_collecting:
            return None
        home, code = str(frame.f_globals.get("__name__")), frame.f_code
        if f"{home}.".startswith(_IGNORED) or internals.calls_custom_operator(frame):
            self._ignored_until = frame, "return"
        elif home == "os" and isinstance(frame.f_locals.get("self"), _ENVIRONMENT):
            if code.co_name == "__getitem__":
                self._variables.add(os.fsdecode(frame.f_locals["key"]))
            else:
                self._refusal = "goes through the environment, or changes it,"
        elif home.startswith("torch.distributed."):
            self._values.add(groups.WORLD_SIZE)  # The trace sees what is read of ranks.
            if home.endswith(".distributed_c10d") and _identity(frame.f_back or frame) in self._ran:
                return self._on_answer
        elif home.startswith(_TORCHS_LAYERS) and home not in _TORCHS_BOOKKEEPING:
            self._note_code(home, code.co_qualname)
        elif _identity(frame) in self._ran:
            return self._on_line
        elif self._is_watched(home):
            is_followed = self._lookups.can_follow(frame)
            self._ran[_identity(frame)] = _Function(
                code, frame.f_globals, is_followed, set(), {}, set()
            )
            return self._on_line
        return None

    def _on_answer(self, frame: types.FrameType, event: str, answer: object) -> Any:
        """`torch.distributed` gives ranks and sizes as numbers. The rest describes a back end."""
        if event == "return" and isinstance(answer, str | dict | torch.device):
            self.read_of_groups.add(groups.BACK_END_OF)
        return self._on_answer

    def _on_line(self, frame: types.FrameType, event: str, _: object) -> Any:
        ran = self._ran[_identity(frame)]
        ran.lines.add(frame.f_lineno)
        if event == "line" and ran.is_followed:
            self._lookups.see_line(frame)
        if event == "line" and (name := identity_asked(frame)):
            self._refusal = self._refusal or f"calls {name}"
        for value in frame.f_locals.values() if event == "return" else ():
            if type(value) is str:
                ran.texts.add(value)
            else:
                scope = value if issubclass(type(value), type | types.ModuleType) else type(value)
                ran.handled[id(scope)] = scope
        return self._on_line

    def _on_native(self, frame: types.FrameType, event: str, function: Any) -> None:
        if self._ignored_until == (frame, event.replace("exception", "return")):
            self._ignored_until = None
        elif event == "c_call" and not (self._ignored_until or self._is_collecting):
            self._call_native(frame, function)

    def _call_native(self, frame: types.FrameType, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        if function.__module__ or isinstance(owner, types.ModuleType | None):
            home = function.__module__ or getattr(owner, "__name__", "builtins")
        else:  # For a method, find the nearest class that defines it natively.
            classes = (owner if isinstance(owner, type) else type(owner)).__mro__
            members = ((cls, vars(cls).get(function.__name__)) for cls in classes)
            home = next(
                (c for c, m in members if hasattr(m, "__objclass__")), classes[0]
            ).__module__
        if function.__name__ == "print":
            self._ignored_until = frame, "c_return"
        elif function is os.fspath or package_of(frame.f_globals.get("__name__")) == "warmpipe":
            return
        elif package_of(home).strip("_") not in _PURE or (
            function.__name__ in _NEVER_PURE and _identity(frame) in self._ran
        ):
            self._refusal = self._refusal or f"calls {home.lstrip('_')}.{function.__qualname__}"

    def _is_watched(self, home: str) -> bool:
        """Whether a module is a user's or a package's, not Python's, torch's, numpy's or ours."""
        package = package_of(home)
        return (
            package not in ("torch", "numpy", "warmpipe") and self._packages.version(package) != ""
        )

    def _note_code(self, home: str, path: str) -> None:
        self._code[home].add(path.partition(".<")[0])

    def _note_function(self, ran: _Function, read: bytecode.Code) -> None:
        """Records the code and the values that one function named on the lines that ran."""
        code, namespace, texts = ran.code, ran.namespace, ran.texts
        home = str(namespace.get("__name__"))
        computes_names = not _BY_COMPUTED_NAME.isdisjoint(read.names)
        names = read.names | (read.strings | texts if computes_names else set())
        is_described = code in self._call.fingerprint.described_code
        has_name = getattr(sys.modules.get(home), "__dict__", None) is namespace
        if has_name and not is_described:
            self._note_code(home, code.co_qualname)
        scopes = [*ran.handled.values(), *_imported(read, home, texts)]
        scopes += self._call.fingerprint.scopes
        for name in read.globals:
            value = namespace.get(name, vars(builtins).get(name))
            scopes.append(value)
            if computes_names and name in read.handed_on and isinstance(value, types.ModuleType):
                self._note_all(value)
            if name not in namespace:
                if name in vars(builtins) and is_data(name, value) and name not in _CONSTANTS:
                    self._note_value("builtins", name, value)
            elif has_name and not is_described:
                self._note_value(home, name, value)
            elif not is_described and is_data(name, value):
                self._refusal = f"reads {name} in code that belongs to no module"
        seen: set[int] = set()
        for scope in scopes:
            if id(scope) not in seen:
                seen.add(id(scope))
                scopes += self._note_members(scope, names, is_described)

    def _note_members(self, scope: Any, names: Set[str], is_described: bool) -> Iterator[Any]:
        """Records what a module or class has under these names, and yields the values."""
        if not issubclass(type(scope), type | types.ModuleType):
            yield from self._values_in(scope, names)
            scope = type(scope)
        is_class = isinstance(scope, type)
        for owner in scope.__mro__ if is_class else [scope]:
            home = owner.__module__ if is_class else owner.__name__
            prefix = f"{owner.__qualname__}." if is_class else ""
            # The fingerprint already covers the user's own values that the user's code can reach.
            is_known = owner in self._call.fingerprint.described_code or (
                is_described and not self._packages.is_library(home)
            )
            for name in sorted(vars(owner).keys() & names):
                value = vars(owner)[name]
                is_method = (
                    is_class and hasattr(type(value), "__get__") and type(value) is not MEMOIZED
                )
                if name.startswith("__") or is_method:
                    continue
                if owner is sys and type(value) is list:
                    self._note_value(home, name, value)
                elif owner is numpy and name == "random":
                    self._refusal = "uses numpy.random"
                elif self._is_watched(home) and not is_known:
                    if "<" in prefix and literal(value) is None:
                        self._refusal = f"reads {prefix}{name}, of a class that has no name,"
                    self._note_value(home, prefix + name, value)
                yield value

    def _values_in(self, value: Any, names: Set[str]) -> list[Any]:
        """Returns what an object or container holds, which may be more classes and modules."""
        if value is sys.modules:
            return []
        if issubclass(type(value), dict):
            keys = self._lookups.keys_of("", value)
            return [
                item
                for key, item in [*dict.items(value)]
                if keys is None or any(is_key(key, each) for each in keys)
            ]
        if issubclass(type(value), list | tuple):
            return [*value]
        attributes = getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
        return [attributes[name] for name in attributes.keys() & names]

    def _note_all(self, module: types.ModuleType) -> None:
        if self._is_watched(module.__name__) and self._packages.is_library(module.__name__):
            self._values.add(f"{VALUE}{module.__name__}:{EVERYTHING}")

    def _note_value(self, home: str, path: str, value: object) -> None:
        if type(value) is MEMOIZED:
            package = package_of(getattr(value, "__module__", None))
            self.uses_memoized |= package not in self._packages.core
        if not is_data(path, value):
            self._note_code(home, path)
            return
        keys = self._lookups.keys_of(path.rpartition(".")[2], value)
        of_entry = self._call.fingerprint.readings.of_entry
        entries = {of_entry(home, path, value, key) for key in keys or ()}
        is_whole = not entries or None in entries
        self._values.update([f"{VALUE}{home}:{path}"] if is_whole else map(str, entries))


def _identity(frame: types.FrameType) -> tuple[int, int]:
    """Identifies a frame's function. The same code may run with different globals."""
    return id(frame.f_code), id(frame.f_globals)


def _imported(code: bytecode.Code, home: str, texts: Set[str]) -> list[types.ModuleType]:
    """Returns the modules that a function imports while it runs, or looks up by name."""
    names = {*code.imports}
    if {"modules", "import_module", "__import__"} & code.names:
        names |= code.strings | texts
    parents = [home.rsplit(".", up)[0] for up in range(home.count(".") + 1)]
    wanted = {*names, *(f"{parent}.{name}".rstrip(".") for parent in parents for name in names)}
    return [module for name in sorted(wanted) if (module := sys.modules.get(name))]
