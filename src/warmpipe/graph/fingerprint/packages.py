"""Tells libraries, which their version identifies, from a user's code, which must be read."""

import functools
import importlib.metadata
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any, NamedTuple

from warmpipe.keys.encoding import sha256

_BACKPORTS = ("typing_extensions",)
_IN_A_NAMESPACE = ("optimum.quanto.",)  # Libraries whose top-level name has no version.
_INSTALL_FOLDERS = ("site-packages", "dist-packages")
_STDLIB_FOLDER = sysconfig.get_path("stdlib")


class Packages(NamedTuple):
    """The rules that decide whether a package is a library or a user's code."""

    core: tuple[str, ...]
    """Packages that always count as libraries. Their globals only say what else is installed."""
    wrapping: tuple[str, ...]
    """Libraries whose decorators other libraries use. Such a wrapper is not a patch."""
    known: tuple[str, ...] = ()
    """Further packages that are libraries wherever they lie, as after `pip install -e`."""

    def version(self, package: str) -> str | None:
        """A version for a library, "" for the standard one, `None` for a user's code."""
        return library_version(package, package in self.core or package in self.known)

    def is_library(self, module_name: str | None) -> bool:
        return self.version(package_of(module_name)) is not None

    def qualified_name(self, cls: type) -> str:
        """The class's name. That of a user's class omits its module, which may be `__main__`."""
        name = cls.__qualname__
        return f"{cls.__module__}.{name}" if self.is_library(cls.__module__) else name

    def is_patch(self, name: str, value: Any, home: str) -> bool:
        """Whether someone else put the value under `name` in `home`, or in a class there."""
        if isinstance(value, staticmethod | classmethod | types.MethodType):
            value = value.__func__
        elif isinstance(value, property):
            value = value.fget
        if isinstance(value, types.FunctionType):
            return not self._is_own(value, name, home)
        if isinstance(value, types.BuiltinFunctionType):
            return value.__name__ != name
        if isinstance(value, functools.partial | functools.partialmethod):
            return True
        cls = value if isinstance(value, type) else type(value)
        return callable(value) and not self.is_library(cls.__module__)

    def is_replaced(self, name: str, value: Any, home: str) -> bool:
        """As `is_patch`, but allows that `torch.fft.fftn` is called `fft_fftn`."""
        if isinstance(value, types.BuiltinFunctionType) and value.__name__.endswith(f"_{name}"):
            return False
        return self.is_patch(name, value, home)

    def _is_own(self, function: Any, name: str, home: str) -> bool:
        """Whether it is the library's own function of that name, with no wrapper of another's."""
        while isinstance(function, types.FunctionType):
            package = package_of(home_of(function))
            if not self.is_library(package):
                return function.__code__.co_filename == "<string>" and name.startswith("__")
            if package == "dataclasses" and name == "__replace__":  # Since Python 3.13.
                return True
            generated = "<locals>" in function.__code__.co_qualname
            is_foreign = package not in (package_of(home), *self.wrapping)
            if generated and is_foreign and self.version(package):
                return False
            if function.__code__.co_name == name:
                return True
            if not hasattr(function, "__wrapped__"):
                return generated
            function = function.__wrapped__
        return True


def package_of(module_name: str | None) -> str:
    name = module_name or ""
    if f"{name}.".startswith(_IN_A_NAMESPACE):
        return ".".join(name.split(".")[:2])
    return name.partition(".")[0]


@functools.cache
def library_version(package: str, is_known: bool) -> str | None:
    module = sys.modules.get(package)
    file = getattr(module, "__file__", None) or ""
    if package in sys.stdlib_module_names and (not file or file.startswith(_STDLIB_FOLDER)):
        return ""
    if not (is_known or _is_installed(package, Path(file))):
        return None
    if package in _BACKPORTS:
        return ""
    try:
        return str(getattr(module, "__version__", "")) or importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _is_installed(package: str, file: Path) -> bool:
    """Whether an installer has put the file there. `pip install --target` may use any folder."""
    if any(folder in file.parts for folder in _INSTALL_FOLDERS):
        return True
    depth = package.count(".") + (file.stem == "__init__")
    if len(file.parents) <= depth:
        return False
    folder = file.parents[depth]
    # Only an installer writes a RECORD. A project's own egg-info has none.
    records = (
        each.read_text("RECORD") for each in importlib.metadata.distributions(path=[str(folder)])
    )
    return any(f"\n{file.relative_to(folder)}," in f"\n{record}" for record in records)


def home_of(function: types.FunctionType) -> str:
    """The module whose source holds the function. `functools.wraps` rewrites `__module__`."""
    return str(function.__globals__.get("__name__", ""))


def full_name(function: types.FunctionType) -> str:
    return f"{home_of(function)}.{function.__code__.co_qualname}"


@functools.cache
def source_digest(module_name: str) -> str:
    """A digest of the module's file: editable installs change their code under one version."""
    try:
        return sha256(Path(sys.modules[module_name].__file__ or "").read_bytes())[:16]
    except (AttributeError, KeyError, OSError):
        return "unreadable"
