"""Finds changes to a library that its version does not show, above all replaced functions."""

import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping, Set
from typing import Any

import torch

from warmpipe.graph.fingerprint import bytecode
from warmpipe.graph.fingerprint.literals import literal
from warmpipe.graph.fingerprint.packages import (
    Packages,
    home_of,
    package_of,
    source_digest,
)
from warmpipe.graph.fingerprint.snapshot import Watchlist
from warmpipe.graph.torch_compat import internals

Finding = tuple[str, object]
"""A path, and the value to describe there."""


def in_operators(packages: Packages, watched: Watchlist) -> Iterator[Finding]:
    """Finds replaced operators, such as `torch.cat`, but not the likes of `torch.load`."""
    for label, namespace, names in _operator_tables():
        watched.lookups.append((namespace, names))
        for name, own_name in names.items():
            if packages.is_replaced(own_name, namespace[name], "torch"):
                yield f"<{label}>.{name}", namespace[name]
    members = vars(torch.Tensor)  # It inherits most methods, so a patch adds a name.
    watched.add(members)
    for name in sorted(members.keys() & internals.TENSOR_METHODS):
        if packages.is_replaced(name, members[name], "torch"):
            yield f"<torch.Tensor>.{name}", members[name]


class Helpers:
    """Follows a library's functions through the global names in their code, within its package.

    Outside the core libraries, a package may be the user's own, reinstalled under one version or
    set up through its globals. There the sources and the plain values count too.

    Readings follow much of the same code, but can't take the place of this. What it finds is in the
    keys of quantized models and of text encoders. It also follows the kernels of custom
    operators for `KernelWatch`, which readings skip. And it tells `SharedState` which namespaces to
    clean after a trace, before any reading has been recorded.
    """

    def __init__(self, packages: Packages, watched: Watchlist, described: set[str]) -> None:
        self._packages = packages
        self._watched = watched
        self._described = described
        """Modules whose patches are known already."""
        self._waiting: deque[Iterator[Finding]] = deque()
        self._functions: set[types.FunctionType] = set()
        self._names: set[tuple[str, str]] = set()

    def add(self, value: Any, package: str) -> None:
        """Adds a function to follow, if it is the package's or a core library's."""
        value = getattr(value, "__func__", value) if type(value) in _METHODS else value
        while isinstance(value, types.FunctionType | MEMOIZED):
            if isinstance(value, types.FunctionType):
                if value in self._functions:
                    return
                home = package_of(home_of(value))
                if home != "torch" and home in (package, *self._packages.core):
                    self._functions.add(value)
                    self._waiting.append(self._function(value))
            else:
                self._watched.reaches(value)
            value = getattr(value, "__wrapped__", None)

    def add_names(self, module: types.ModuleType, names: Set[str]) -> None:
        """Adds the names that a user's code may read from a library's module."""
        self._waiting.append(self._globals(module.__name__, vars(module), names))

    def findings(self) -> Iterator[Finding]:
        """Yields what the functions reach. More may be added meanwhile."""
        while self._waiting:
            yield from self._waiting.popleft()

    def _function(self, function: types.FunctionType) -> Iterator[Finding]:
        home = home_of(function)
        if package_of(home) not in self._packages.core:
            yield f"<{home}> file", source_digest(home)
        yield from self._globals(home, function.__globals__, bytecode.names(function.__code__))

    def _globals(self, home: str, namespace: dict[str, Any], names: Set[str]) -> Iterator[Finding]:
        """Follows global names, also as attributes of the package's other modules."""
        package, homes = package_of(home), [(home, namespace)]
        for home, namespace in homes:
            self._watched.reaches(namespace)
            for name, value in _named(home, namespace, names):
                if isinstance(value, types.ModuleType):
                    is_new = all(value.__name__ != known for known, _ in homes)
                    if is_new and package_of(value.__name__) == package:
                        homes.append((value.__name__, vars(value)))
                elif (home, name) not in self._names and not name.startswith("__"):
                    self._names.add((home, name))
                    yield from self._global(home, namespace, name)

    def _global(self, home: str, namespace: dict[str, Any], name: str) -> Iterator[Finding]:
        value, package = namespace[name], package_of(home)
        if not callable(value):
            if package in self._packages.core or literal(value) is None:
                return
            yield f"<{home}> global {name}", value
        elif not self._packages.is_replaced(name, value, home):
            self.add(value, package)
        elif home not in self._described:
            yield f"<{home}> global {name}", value
        self._watched.lookups.append((namespace, [name]))


MEMOIZED = type(functools.cache(print))
_METHODS = (staticmethod, classmethod)


def _named(home: str, namespace: dict[str, Any], names: Set[str]) -> list[tuple[str, Any]]:
    found = {name: namespace[name] for name in namespace.keys() & names}
    if "__path__" in namespace:  # A lazy package holds a submodule only after its first use.
        missing = {name: sys.modules.get(f"{home}.{name}") for name in names - found.keys()}
        found |= {name: module for name, module in missing.items() if module}
    return sorted(found.items(), key=operator.itemgetter(0))


def _operator_tables() -> list[tuple[str, Mapping[str, Any], dict[str, str]]]:
    """The namespaces of torch's operators, each with a label and its functions' own names."""
    tables: list[tuple[str, Mapping[str, Any], dict[str, str]]] = [
        ("torch.nn.Module", vars(torch.nn.Module), internals.MODULE_CALL_PATH)
    ]
    for module in (torch, torch.fft, torch.linalg, torch.special):
        names = vars(module).keys() & internals.OPERATORS if module is torch else vars(module)
        public = {name: name for name in sorted(names) if not name.startswith("_")}
        tables.append((module.__name__, vars(module), public))
    return tables
