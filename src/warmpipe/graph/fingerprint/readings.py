"""Reads the values outside a module and its arguments that a call depends on.

A reading is one such value, for example a package's global setting. A build records the names
(`eager/reads.py`), and puts a digest of each value into the graph's conditions. A warm start
looks the same names up, and traces nothing.
"""

import contextlib
import contextvars
import functools
import inspect
import logging
import os
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from warmpipe.graph.errors import BadMoment, Unsupported
from warmpipe.graph.fingerprint import bytecode, packed
from warmpipe.graph.fingerprint.packages import (
    Packages,
    full_name,
    home_of,
    package_of,
    source_digest,
)
from warmpipe.graph.fingerprint.passthrough import see_through
from warmpipe.graph.fingerprint.patches import MEMOIZED
from warmpipe.graph.fingerprint.snapshot import Snapshot
from warmpipe.graph.fingerprint.values import Place, ValueWalker
from warmpipe.graph.ranks import groups
from warmpipe.graph.torch_compat import internals
from warmpipe.keys.conditions import CODE, ENVIRONMENT, VALUE, Expression, holds
from warmpipe.keys.encoding import canonical, sha256
from warmpipe.keys.manifest import Manifest
from warmpipe.system import forks

EVERYTHING = "*"
"""Stands for all of a module's data, where code reads its attributes by computed names."""

_AT = ", at "
_DIGITS = 12  # A JSON reader keeps a number of this size exact.
_SEEN_CALLABLES = ("builtins", "operator", "types", "numpy", "torch")
_CODE = (types.ModuleType, type, types.BuiltinFunctionType, logging.Logger)
_WRAPPED = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MEMOIZED: ("__wrapped__",),
}


class Readings(Mapping[str, float]):
    """Digests by name, such as `value of boost:SETTINGS`. Each is computed on first use.

    It also has the variables of `ranks/groups.py`, such as `rank`, and finds groups by name.
    """

    def __init__(self, packages: Packages, held: Mapping[str, groups.Group] = {}) -> None:
        """`held` has the process groups of the module itself."""
        self._packages, self.held = packages, held
        self._merging = forks.ChildSafeLock()
        self.forget()

    def __getitem__(self, name: str) -> int:
        if not (name.startswith((CODE, VALUE, ENVIRONMENT)) or groups.is_variable(name)):
            raise KeyError(name)
        try:
            return self.read(name)
        except Unsupported:
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return iter([*self._found])

    def __len__(self) -> int:
        return len(self._found)

    def read(self, name: str) -> int:
        """Returns the digest. Raises `Unsupported` for a value whose state can't be read."""
        if (digest := self._found.get(name)) is None:
            walker = _Walker(self._packages)
            if groups.is_variable(name):
                walker.watched.follow(groups.world)
                digest = groups.value_of(name, self.group)
            else:
                try:
                    walker.read(name)
                except RecursionError:
                    raise Unsupported(f"the {name} is nested too deeply") from None
                digest = int(sha256(canonical(walker.facts))[:_DIGITS], 16)
            self._snapshots.append(Snapshot(walker.watched))
            self.groups |= {f"{name}{_AT}{path}": group for path, group in walker.groups.items()}
            self._constants |= walker.constants
            self._found[name] = digest
        return digest

    def group(self, name: str) -> groups.Group:
        """The process group of that name. Raises `KeyError` if there is none."""
        if name == groups.WORLD and (world := groups.world()):
            return world
        if name not in self.groups and name.startswith((CODE, VALUE)):
            self.read(name.partition(_AT)[0])
        return self.groups[name]

    def hold(self) -> bool:
        """Whether each value is still what it was."""
        apart = [*self._snapshots]
        if len(apart) < 2:
            return not apart or apart[0].holds()
        # One snapshot is quicker than many. It is taken first, so that it hides no change.
        merged = [Snapshot.of_all(apart)]
        if not all(map(Snapshot.holds, apart)):
            return False
        with self._merging():
            if self._snapshots[: len(apart)] == apart:
                self._snapshots[: len(apart)] = merged
        return True

    def forget(self) -> None:
        self.groups = dict(self.held)
        """By name, the module's process groups and those in the values that were read."""
        self._found: dict[str, int] = {}
        self._constants: set[int] = set()
        self._snapshots: list[Snapshot] = []
        self._unmet: dict[str, list[Expression]] = {}

    def require_not_among(self, arguments: Mapping[str, torch.Tensor]) -> None:
        """Raises `BadMoment` if an argument is a tensor that was read, which `is` would show."""
        for name, tensor in arguments.items() if self._constants else ():
            if id(tensor) in self._constants:
                raise BadMoment(f"the argument {name} is also a package's own tensor")

    def unmet(self, manifest: Manifest) -> list[Expression]:
        """The entry's conditions, less those that these readings are known to meet."""
        known = self._unmet
        if manifest.id not in known:
            needed = manifest.key.call.conditions
            known[manifest.id] = [each for each in needed if not holds(each, self)]
        return known[manifest.id]

    def of_entry(self, home: str, path: str, container: Any, key: object) -> str | None:
        """The name of the reading of one entry of a dict or a set, if its key has a text."""
        stored = next((each for each in [*container] if is_key(each, key)), key)
        label = _Walker(self._packages).label(stored)
        return label and f"{VALUE}{home}:{path}[{label}]"


def is_key(stored: object, key: object) -> bool:
    return stored is key or (isinstance(key, str | int | float | tuple) and stored == key)


class _Walker(ValueWalker):
    """Describes data in full, but code only by name. Code that ran has its own reading."""

    def __init__(self, packages: Packages) -> None:
        super().__init__()
        self._packages = packages
        self.constants: set[int] = set()
        """The ids of the tensors that were met."""

    def read(self, name: str) -> None:
        if name.startswith(ENVIRONMENT):
            read = functools.partial(os.environ.get, name.removeprefix(ENVIRONMENT))
            self.watched.measures.append(read)
            self.walk(read(), "")
            return
        is_code = name.startswith(CODE)
        home, _, paths = name.removeprefix(CODE if is_code else VALUE).partition(":")
        # Only what is imported already: a cache must not choose what to import.
        module = self._item(sys.modules, home)
        if is_code and package_of(home) != "torch" and self._packages.is_library(home):
            self.facts[home] = source_digest(home) if module is not ... else "absent"
        paths, _, label = paths.removesuffix("]").partition("[")
        for path in paths.split():
            value = functools.reduce(self._member, path.split("."), module)
            if label and isinstance(value, dict | set):
                self._entry(value, label)
            elif is_code:
                self._code(value, path)
            else:
                self.walk(value, path)

    def _entry(self, container: dict[Any, Any] | set[Any], label: str) -> None:
        self.watch(container)
        self.facts["in"] = type(container).__name__
        for index, key in enumerate(key for key in [*container] if self.label(key) == label):
            self.walk(isinstance(container, set) or dict.__getitem__(container, key), str(index))

    def _member(self, owner: object, name: str) -> Any:
        namespace = getattr(owner, "__dict__", {})
        if name != EVERYTHING:
            return self._item(namespace, name)
        self.watch(namespace)
        items = sorted(internals.without_dynamos_globals(dict(namespace)).items())
        return tuple((key, value) for key, value in items if is_data(key, value))

    def _item(self, namespace: Mapping[str, Any], name: str) -> Any:
        self.watched.lookups.append((namespace, [name]))
        return namespace.get(name, ...)

    def _code(self, value: Any, path: str) -> None:
        """Describes a function, and its bytecode too if that is not what its file says."""
        self.walk(value, path)
        while type(value) in _WRAPPED or isinstance(value, types.FunctionType):
            path += "."
            if type(value) in _WRAPPED:
                value = getattr(value, _WRAPPED[type(value)][0])
                continue
            self.watched.functions.add(value)
            home = home_of(value)
            if self._packages.version(package_of(home)) and value.__code__ not in as_written(home):
                self.facts[f"{path}__code__"] = bytecode.digest(value.__code__)
            value = vars(value).get("__wrapped__")

    def walk_mutable(self, value: Any, path: str, place: Place | None) -> None:
        value = see_through(value)
        if type(value) is MEMOIZED:
            self.watched.follow_clearing(value)
        if type(value) in _WRAPPED:
            self.facts[path] = type(value).__name__
            for field in _WRAPPED[type(value)]:
                self.walk(getattr(value, field), f"{path}.{field}")
        elif isinstance(value, types.FunctionType):
            self._function(value, path)
        elif isinstance(value, type):
            self.facts[path] = self.describe_class(value)
        elif isinstance(value, types.ModuleType):
            self.facts[path] = value.__name__
        elif type(value) in packed.PLAIN:
            self._constant(value, path)
        elif isinstance(value, contextvars.ContextVar | threading.local):
            self._of_this_thread(value, path)
        elif _has_no_settings(value):
            self._native(value, path)
        else:
            super().walk_mutable(value, path, place)

    def describe_class(self, cls: type) -> str:
        return self._packages.qualified_name(cls)

    def label(self, key: object) -> str | None:
        """The text of a key, which in a registry may be a class or an operator."""
        if isinstance(key, type):
            return self.describe_class(key)
        return super().label(key) or (_name_of(key) if callable(key) else None)

    def _function(self, function: types.FunctionType, path: str) -> None:
        self.watched.functions.add(function)
        code = function.__code__
        if self._packages.version(package_of(home_of(function))) == "":
            self.facts[path] = function.__name__  # Python moves its own between versions.
        elif self._packages.is_library(home_of(function)):
            is_unnamed = code.co_name == "<lambda>"
            self.facts[path] = f"{full_name(function)} {code.co_firstlineno * is_unnamed}"
        else:
            self.facts[path] = bytecode.digest(code)
        self._variables(function, path)

    def _variables(self, function: types.FunctionType, path: str) -> None:
        """Describes a function's closure and defaults, unless it is torch's or Python's own."""
        package = package_of(home_of(function))
        if package == "torch" or self._packages.version(package) == "":
            return
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with contextlib.suppress(ValueError):  # The cell is empty.
                read = functools.partial(getattr, cell, "cell_contents")
                self.walk(self.watched.follow(read), f"{path}:{name}")
        for name in ("__defaults__", "__kwdefaults__"):
            self.walk(getattr(function, name), f"{path}:{name}")

    def _constant(self, tensor: torch.Tensor, path: str) -> None:
        """Describes a tensor that the graph holds a copy of. On a GPU, only writes are counted."""
        self.facts[path] = _contents(tensor)
        self.constants.add(id(tensor))
        read: Any = _contents if tensor.is_cpu or tensor.is_inference() else internals.version
        self.watched.measures.append(functools.partial(read, tensor))

    def _of_this_thread(self, variable: Any, path: str) -> None:
        def describe() -> dict[str, str]:
            walker = _Walker(self._packages)
            is_local = isinstance(variable, threading.local)
            with contextlib.suppress(LookupError):
                walker.walk(vars(variable) if is_local else variable.get(), path)
            return walker.facts

        self.facts |= describe()
        self.watched.measures.append(describe)

    def _native(self, value: Any, path: str) -> None:
        self.facts[path] = _name_of(value)
        owner = getattr(value, "__self__", None) if inspect.isroutine(value) else None
        if not isinstance(owner, types.ModuleType | None):
            self.walk(owner, f"{path}.__self__")


def is_data(name: str, value: object) -> bool:
    cls = type(value)
    is_code = issubclass(cls, _CODE) or hasattr(cls, "__get__")
    return not (is_code or name.startswith("__"))


def _has_no_settings(value: object) -> bool:
    """Whether it is a native function, one of torch's operators or one of Python's annotations.

    A profile hook sees no call of Cython's or ctypes' functions, so those don't count.
    """
    cls, home = type(value), type(value).__module__
    if home.startswith(("torch._ops", "torch._library", "torch._higher", "typing")):
        return True
    is_native = callable(value) and not inspect.isfunction(inspect.getattr_static(cls, "__call__"))
    return is_native and "cython" not in cls.__name__ and package_of(home) in _SEEN_CALLABLES


def _name_of(value: Any) -> str:
    if type(value).__module__ == "torch._ops":
        return str(value)
    return str(getattr(value, "__name__", type(value).__name__))


def _contents(tensor: torch.Tensor) -> str:
    flat = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).view(-1)
    return f"{tensor.dtype} {[*tensor.shape]} {sha256(flat.view(torch.uint8).numpy().tobytes())}"


@functools.cache
def as_written(module_name: str) -> frozenset[types.CodeType]:
    """The code of each function in a module's file."""
    try:
        spec: Any = sys.modules[module_name].__spec__
        return frozenset(bytecode.blocks(spec.loader.get_code(spec.name)))
    except (AttributeError, ImportError, KeyError, OSError, SyntaxError):
        return frozenset()
