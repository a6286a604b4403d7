"""Describes code. A library is known by its version and its patches, user code by its bytecode."""

import contextlib
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import torch

from warmpipe.graph.errors import Unsupported
from warmpipe.graph.fingerprint import bytecode, packed, patches
from warmpipe.graph.fingerprint.packages import (
    Packages,
    full_name,
    home_of,
    package_of,
    source_digest,
)
from warmpipe.graph.fingerprint.passthrough import Transparent, see_through
from warmpipe.graph.fingerprint.snapshot import Watchlist
from warmpipe.graph.fingerprint.values import Place, ValueWalker
from warmpipe.graph.torch_compat import internals

_NATIVE_CALLABLES = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
)
_FIELDS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}

# Class members that Python keeps for itself, or that have run before any call.
_NOT_PART_OF_A_CALL = frozenset(
    """__module__ __qualname__ __doc__ __dict__ __weakref__ __annotations__ __annotate_func__
    __annotations_cache__ __firstlineno__ __static_attributes__ __slots__ __slotnames__
    __abstractmethods__ _abc_impl __dataclass_fields__ __dataclass_params__ __match_args__
    __orig_bases__ __parameters__ __repr__ __init_subclass__ __setstate__ __getstate__
    ___needs_generation_tag_patch""".split()  # noqa: SIM905
)

# Modules whose functions every model calls, and that speed-up libraries replace.
_OPERATOR_MODULES = ("torch.nn.functional",)

# Their results are no function of the inputs, and a graph would freeze the first one.
_IMPURE_MODULES = ("random", "secrets", "time", "datetime", "uuid", "numpy.random")


class CodeWalker(ValueWalker):
    """Describes functions, classes and Python modules, as well as data."""

    packages = Packages(core=("torch",), wrapping=("torch",))

    def __init__(self) -> None:
        super().__init__()
        self.libraries: dict[str, str] = {}
        self.library_code = Watchlist()
        self.user_classes: list[type] = []
        self.shares_state = False
        """Whether the code reaches mutable data that a copy of the module would share."""
        self.mentioned: set[str] = set()
        """The attribute names that the user's code may read."""
        self.described_code: set[types.CodeType] = set()
        """The user's functions whose code and globals are in the facts."""
        self.scopes: list[object] = []
        """The classes and Python modules that were met, whose attributes any code may read."""
        self._classes: dict[type, str] = {}
        self._modules: set[str] = set()
        self._submodules: set[tuple[types.ModuleType, bytecode.Code | None, str]] = set()
        self._helpers = patches.Helpers(self.packages, self.library_code, self._modules)
        self._inside_code = False

    def walk(self, value: Any, path: str, place: Place | None = None) -> None:
        if issubclass(type(value), Transparent):
            value = see_through(value)
        if isinstance(value, type):
            self.facts[path] = f"class {self.describe_class(value)}"
        elif self.is_interchangeable(value):
            self.walk_object(value, path)
        elif type(value) in _FIELDS:
            self.facts[path] = type(value).__name__
            for field in _FIELDS[type(value)]:
                self.walk(getattr(value, field), f"{path}.{field}")
        else:
            super().walk(value, path, place)

    def walk_mutable(self, value: Any, path: str, place: Place | None) -> None:
        if type(value) in packed.PLAIN:  # By far the commonest.
            super().walk_mutable(value, path, place)
        elif internals.is_dynamo_wrapper(value):
            raise Unsupported(f"{path} went through torch.compile. Use it or warmpipe, not both")
        elif isinstance(value, types.FunctionType):
            self._function(value, path)
        elif isinstance(value, patches.MEMOIZED):
            self.watched.reaches(value)
            self.watched.follow_clearing(value)
            self.walk(value.__wrapped__, path)
        elif isinstance(value, types.ModuleType):
            self._python_module(value, path, None)
        elif isinstance(value, _NATIVE_CALLABLES):
            self._native_callable(value, path)
        elif operators := internals.operators_behind(value):
            self.facts[path] = str(value)
            self.walk_operators(operators)
        elif type(value).__module__ in ("torch._ops", "typing") or type(value).__name__ == "ufunc":
            self.facts[path] = str(value)
        elif isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
            self.facts[path] = "field"
        else:
            self.shares_state |= self._inside_code and not isinstance(value, torch.Tensor)
            super().walk_mutable(value, path, place)

    @staticmethod
    def traced_forward(module: torch.nn.Module) -> Callable[..., Any] | None:
        """A function to trace in the place of the `forward` of the module's class, if any."""
        return None

    def is_interchangeable(self, value: object) -> bool:
        """Whether it is the same to the graph if two places share this object or each have one."""
        return False

    def watch(self, container: Any) -> None:
        self.shares_state |= self._inside_code
        super().watch(container)

    def describe_class(self, cls: type) -> str:
        if cls not in self._classes:
            name = self.packages.qualified_name(cls)
            twins = sum(known.partition("#")[0] == name for known in self._classes.values())
            self._classes[cls] = name = f"{name}#{twins + 1}" if twins else name
            self.scopes.append(cls)
            with self._reading_code():
                self._class_body(cls, name)
        return self._classes[cls]

    def walk_operator_modules(self) -> None:
        with self._reading_code():
            for name in _OPERATOR_MODULES:
                self._library_module(name)
            for path, value in patches.in_operators(self.packages, self.library_code):
                self.walk(value, path)

    def walk_remainder(self) -> None:
        """Describes what the code that was met reaches: helpers, and attributes of tensors."""
        with self._reading_code():
            for path, value in self._helpers.findings():
                self.walk(value, path)
            if self.mentioned:
                self.walk_tensor_attributes(self.mentioned)

    def _class_body(self, cls: type, name: str) -> None:
        # `in_operators` covers the members of `Module` that a call goes through.
        if cls is torch.nn.Module or self.packages.version(_package(cls)) == "":
            return
        bases = [self.describe_class(base) for base in cls.__bases__]
        members = {k: v for k, v in vars(cls).items() if k not in _NOT_PART_OF_A_CALL}
        if issubclass(cls, torch.nn.Module):
            members.pop("__init__", None)
        if self.packages.is_library(cls.__module__):
            self.library_code.add(vars(cls))
            self.library_code.reaches(cls)
            self._note_library(cls.__module__)
            if "forward" in members or "__call__" in members:
                self._library_module(cls.__module__)
                for value in members.values():
                    self._helpers.add(value, _package(cls))
            self._patches(members, cls.__module__, name)
            self._constants(members, name)
            return
        self.user_classes.append(cls)
        self.watched.add(vars(cls))
        self.facts[f"<{name}> bases"] = ", ".join(bases)
        for member, value in members.items():
            if type(value).__name__ != "_tuplegetter":
                self.walk(value, f"<{name}>.{member}")

    def _library_module(self, name: str) -> None:
        if name in self._modules or name not in sys.modules:
            return
        self._modules.add(name)
        package = self._note_library(name)
        if package != "torch":
            self.facts[f"<{name}> source"] = source_digest(name)
        namespace = vars(sys.modules[name])
        self.library_code.add(namespace)
        namespace = internals.without_dynamos_globals(namespace)
        self._patches(namespace, name, name)
        if package not in self.packages.core:  # Theirs say which optional packages are installed.
            self._constants(namespace, name)

    def _patches(self, namespace: Mapping[str, Any], home: str, label: str) -> None:
        """Describes the functions in a library's class or module that are not its own."""
        for name, value in list(namespace.items()):
            if self.packages.is_patch(name, value, home):
                self.walk(value, f"<{label}>.{name}")
            elif isinstance(value, types.FunctionType):
                self._borrowed(inspect.unwrap(value), f"{label}.{name}", f"<{label}>.{name}")

    def _borrowed(self, function: Any, expected: str, path: str) -> None:
        """Notes a library's function that is found outside the module that defines it.

        Either it was imported there, or it replaces a function of the same name.
        """
        if not isinstance(function, types.FunctionType):
            return
        home, place = home_of(function), full_name(function)
        if place != expected and self.packages.version(package_of(home)):
            self.facts[path] = place
            self._note_library(home)

    def _constants(self, namespace: Mapping[str, Any], label: str) -> None:
        for name, value in list(namespace.items()):
            if type(value) in (bool, int, float) and not name.startswith("__"):
                self.facts[f"<{label}>.{name}"] = repr(value)

    def _note_library(self, module_name: str) -> str:
        package = package_of(module_name)
        version = self.packages.version(package)
        if version and package != "torch":  # The machine's part of the key has torch's.
            self.libraries[package] = version
        return package

    def _function(self, function: types.FunctionType, path: str) -> None:
        home = home_of(function)
        with self._reading_code():
            if self.packages.is_library(home):
                _refuse_impure(home, path)
                package = self._note_library(home)
                self.facts[path] = full_name(function)
                if self.packages.version(package):
                    self._helpers.add(function, package)
            else:
                self._user_function(function, path)
            for name, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            ):
                with contextlib.suppress(ValueError):  # The cell is empty.
                    self._follow(
                        functools.partial(getattr, cell, "cell_contents"), path, name, function
                    )

    def _user_function(self, function: types.FunctionType, path: str) -> None:
        self.watched.functions.add(function)
        code = bytecode.read(function.__code__)
        if code.assigns:
            raise Unsupported(f"{path} has a side effect: it assigns to {code.assigns[0]}")
        self.facts[path] = f"code {code.digest}"
        self.described_code.update(bytecode.blocks(function.__code__))
        self.mentioned |= code.names | code.strings
        if "ops" in code.names:
            self.walk_operators(internals.custom_operators(code.names | code.strings))
        self.watched.reaches(function.__globals__)
        self.watched.owners.append(function)
        self.watched.add(vars(function))
        for name in ("__defaults__", "__kwdefaults__", *vars(function)):
            if getattr(function, name) is not None and name not in ("__wrapped__", "__signature__"):
                self._follow(functools.partial(getattr, function, name), path, name, function)
        for name in code.globals:
            if name in function.__globals__:
                read = functools.partial(operator.getitem, function.__globals__, name)
                self._follow(read, path, name, function)
        for name in code.imports:
            if not self.packages.is_library(name):
                raise Unsupported(f"{path} imports {name} while it runs. Import it at the top")
            _refuse_impure(name, path)

    def walk_operators(self, operators: list[Any]) -> None:
        """Describes custom operators' declarations. A graph calls their present kernels."""
        for operator_ in operators:
            if operator_.namespace not in internals.TORCH_NAMESPACES:
                read = functools.partial(_declaration, *internals.operator_name(operator_))
                self.facts[f"<operator {operator_.name()}>"] = read()
                self.watched.measures.append(read)

    def _follow(self, read: Any, path: str, name: str, user: types.FunctionType) -> None:
        """Describes and watches a variable that a function uses."""
        value = self.watched.follow(read)
        if isinstance(value, types.ModuleType):
            self._python_module(value, f"{path}:{name}", bytecode.read(user.__code__), name)
        else:
            self.walk(value, f"{path}:{name}")

    def _python_module(
        self, module: types.ModuleType, path: str, user: bytecode.Code | None, alias: str = ""
    ) -> None:
        """Describes the names that code reads of a user's module, or all if it passes it on."""
        if user and module.__name__.startswith("torch.ops"):
            names = {*user.names, *user.strings, module.__name__.rpartition(".")[2]}
            self.walk_operators(internals.custom_operators(names))
        namespace = vars(module)
        used: Set[str] = user.names if user else namespace.keys()
        if self.packages.is_library(module.__name__):
            _refuse_impure(module.__name__, path)
            if module.__name__ == "numpy" and "random" in used:
                _refuse_impure("numpy.random", path)
            self.facts[path] = f"module {module.__name__}"
            self.scopes += [] if user else [module]
            if self.packages.version(self._note_library(module.__name__)) and user:
                self._helpers.add_names(module, user.names)
            return
        self.facts[path] = "module"
        if user and alias in user.handed_on:
            user, used = None, namespace.keys()
        self.watched.measures.append(namespace.__len__)
        self.watched.reaches(namespace)
        self.watched.variables.append((namespace, {*used}))
        own = internals.without_dynamos_globals(namespace).keys() & used
        for name in sorted(name for name in own if name[:2] != "__"):
            read = functools.partial(operator.getitem, namespace, name)
            if not isinstance(value := self.watched.follow(read), types.ModuleType):
                self.walk(value, f"{path}.{name}")
            elif (use := (value, user, name)) not in self._submodules:
                self._submodules.add(use)
                self._python_module(value, f"{path}.{name}", user, name)

    def _native_callable(self, function: Any, path: str) -> None:
        home = getattr(function, "__module__", None) or ""
        _refuse_impure(home, path)
        self.facts[path] = f"{home}.{function.__qualname__}"
        owner = getattr(function, "__self__", None)
        if owner is not None and not isinstance(owner, types.ModuleType) and not home:
            self.walk(owner, f"{path}.__self__")

    @contextlib.contextmanager
    def _reading_code(self) -> Iterator[None]:
        before = self._inside_code, self.floats_are_inputs, self.renames
        self._inside_code, self.floats_are_inputs, self.renames = True, False, None
        try:
            yield
        finally:
            self._inside_code, self.floats_are_inputs, self.renames = before


def _declaration(name: str, overload: str) -> str:
    """An operator's schema, and the code of its fake implementation."""
    found = internals.find_operator(name, overload)
    code = getattr(internals.fake_of(found), "__code__", None)
    return f"{internals.schema_of(found)}, fake {bytecode.read(code).digest if code else None}"


def _package(cls: type) -> str:
    return package_of(cls.__module__)


def _refuse_impure(module_name: str, path: str) -> None:
    if module_name in _IMPURE_MODULES:
        raise Unsupported(f"{path} uses {module_name}, so its result may change between calls")
