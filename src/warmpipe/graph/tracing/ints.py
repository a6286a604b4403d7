"""Lets a dynamic trace follow the sizes that Python code has as plain ints.

Such a size comes from an argument, from `len(tensor)` or from `int(size)`. In the trace it is one
of torch's symbolic sizes, so arithmetic on it enters the graph, and a comparison becomes a
condition. Any use that needs its value, such as `range(n)`, `hash(n)` or `str(n)`, adds a condition
like `n == 4`. No hook sees `type(n)` or `n is m`, so code that has those gets plain ints.
"""

import builtins
import contextlib
import dis
import functools
import inspect
import itertools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor

from warmpipe.graph.call import Call
from warmpipe.graph.eager.shadow import Shadow
from warmpipe.graph.fingerprint import bytecode
from warmpipe.graph.fingerprint.packages import package_of
from warmpipe.graph.fingerprint.passthrough import is_class_forward
from warmpipe.graph.fingerprint.values import Place
from warmpipe.graph.torch_compat import internals
from warmpipe.graph.torch_compat.patching import Patch
from warmpipe.graph.tracing.isolation import with_own_globals

_MAX_INTS = 64
"""More ints than this are data, such as a list of tokens. Each would slow the trace down."""
_TRACING_PACKAGES = ("torch", "sympy", "warmpipe")
_REVEALING_NAMES = {"type", "id", "__class__", "is_", "is_not", "singledispatch"}

_len, _isinstance = len, isinstance
_TENSORS = (torch.Tensor, FakeTensor)
_PLAIN_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Ints:
    """The sizes that one trace follows through Python code."""

    def __init__(self, call: Call) -> None:
        self._can_follow = not any(map(_can_tell_from_int, _unknown_code(call)))
        is_shared = call.arguments.walker.code_reaches_holder
        is_taken = self._can_follow and not is_shared and len(call.request.ints) <= _MAX_INTS
        self.values = dict(sorted(call.request.ints.items())) if is_taken else {}
        """The arguments' ints that become inputs, by path."""
        self.were_followed = bool(self.values)
        """Whether the trace may have gone otherwise than one with plain ints."""
        self._thread = threading.get_ident()
        self._sizes: list[torch.SymInt] = []

    @contextlib.contextmanager
    def following(self, shadow: Shadow, carriers: Sequence[torch.Tensor]) -> Iterator[None]:
        """Surrounds the traced run. `carriers` has a fake input for each of `values`."""
        with contextlib.ExitStack() as undo:
            for path, carrier in zip(self.values, carriers, strict=True):
                place, size = shadow.arguments.walker.ints[path], self._follow(carrier.shape[-1])
                undo.callback(_put_back, place, size, self.values[path])
                place.write(size)
            if self._can_follow:
                for owner, name, replacement in self._replacements():
                    undo.callback(Patch(owner, name, replacement).undo)
                self._replace_int_in(shadow, undo)
            yield

    def _follow(self, size: Any) -> Any:
        if type(size) is torch.SymInt:
            self.were_followed = True
            self._sizes.append(size)
        return size

    def _replacements(self) -> Iterator[tuple[object, str, Callable[..., Any]]]:
        """Yields (owner, name, replacement). Each acts as before unless it meets a traced size."""

        def length(value: Any, /) -> Any:
            if type(value) in _TENSORS and _is_called_by_model() and value.dim():
                return self._follow(value.shape[0])
            return _len(value)

        def is_instance(value: Any, classes: Any, /) -> bool:
            if _isinstance(value, classes):
                return True
            plain = _PLAIN_TYPES.get(type(value))
            if plain is None or not (_is_called_by_model() and _isinstance(plain(), classes)):
                return False
            self.were_followed = True
            return True

        yield builtins, "len", length
        yield builtins, "isinstance", is_instance
        yield builtins, "max", self._of_many(builtins.max)
        yield builtins, "min", self._of_many(builtins.min)
        for cls, name in itertools.product(_PLAIN_TYPES, ("__hash__", "__repr__")):
            yield cls, name, self._fixing(cls, name)

    def _of_many(self, choose: Callable[..., Any]) -> Callable[..., Any]:
        """Export's `max` and `min` follow two sizes or a list, but compare three arguments."""

        def choice(*args: Any, **kwargs: Any) -> Any:
            if _len(args) > 2 and not kwargs and {*map(type, args)} - {int} == {torch.SymInt}:
                return self._follow(choose(args))
            return choose(*args, **kwargs)

        return choice

    def _fixing(self, cls: Any, name: str) -> Callable[..., Any]:
        """A method that fixes a followed size's value, and then answers as that value does."""
        torchs_method = getattr(cls, name)

        def method(*args: Any) -> Any:
            (size,) = args
            is_tracing = threading.get_ident() == self._thread
            if is_tracing and _is_called_by_model() and self._is_followed(size):
                return getattr(_PLAIN_TYPES[cls](size), name)()
            return torchs_method(size)

        return method

    def _is_followed(self, size: Any) -> bool:
        """torch renames a symbol once it equals another, and drops it once its value is fixed."""
        symbols = internals.symbols_in(size)
        return not symbols or any(symbols & internals.symbols_in(each) for each in self._sizes)

    def _replace_int_in(self, shadow: Shadow, undo: contextlib.ExitStack) -> None:
        """Gives the layers copies of their methods, in which `int(size)` returns the size.

        `int` can't be replaced for the whole process, since other threads compare types with it.
        """

        def to_int(*args: Any, **kwargs: Any) -> Any:
            is_size = len(args) == 1 and type(args[0]) is torch.SymInt and not kwargs
            return self._follow(args[0]) if is_size else int(*args, **kwargs)

        for layer in shadow.module.modules():
            for name, function in _methods_that_call_int(type(layer)).items():
                own = with_own_globals(function, int=to_int)
                own.__kwdefaults__ = function.__kwdefaults__
                method = types.MethodType(own, layer)
                if name == "forward" and is_class_forward(shadow.forward, layer):
                    undo.callback(setattr, shadow, "forward", shadow.forward)
                    shadow.forward = method
                elif name not in vars(layer):
                    vars(layer)[name] = method
                    undo.callback(vars(layer).pop, name, None)


def _put_back(place: Place, size: object, value: int) -> None:
    """Leaves anything else that the call has put there, so that it shows as a side effect."""
    with contextlib.suppress(LookupError):
        if place.read() is size:
            place.write(value)


def _is_called_by_model() -> bool:
    """Whether the function that asks was called by code that expects plain numbers."""
    return package_of(sys._getframe(2).f_globals.get("__name__")) not in _TRACING_PACKAGES


def _methods(cls: type[Any]) -> dict[str, types.FunctionType]:
    """The plain functions that the class has from outside torch, by name."""
    members = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
    return {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member) and package_of(member.__module__) != "torch"
    }


def _methods_that_call_int(cls: type[Any]) -> dict[str, types.FunctionType]:
    return {
        name: function
        for name, function in _methods(cls).items()
        if _only_calls_int(function.__code__)
        and "int" not in function.__globals__
        and not hasattr(function, "__wrapped__")
    }


@functools.lru_cache(maxsize=4096)
def _only_calls_int(code: types.CodeType) -> bool:
    """Whether the code calls `int`, uses that name in no other way, and writes to no global."""
    blocks = [*bytecode.blocks(code)]
    if not any("int" in block.co_names for block in blocks):
        return False
    steps = [step for block in blocks for step in dis.get_instructions(block)]
    if any(s.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or s.argval == "globals" for s in steps):
        return False
    loads = [step for step in steps if step.opname == "LOAD_GLOBAL" and step.argval == "int"]
    return bool(loads) and all("NULL" in step.argrepr for step in loads)  # As before a call.


def _unknown_code(call: Call) -> Iterator[types.CodeType]:
    """Yields the user's code, and the methods of layers from other libraries than the core ones."""
    described = call.fingerprint.described_code | call.arguments.walker.described_code
    yield from (each for each in described if isinstance(each, types.CodeType))
    packages = call.fingerprint.conventions.walker.packages
    for cls in {*map(type, call.module.modules())}:
        for name, function in _methods(cls).items():
            if name != "__init__" and package_of(function.__module__) not in packages.core:
                yield from bytecode.blocks(inspect.unwrap(function).__code__)


@functools.lru_cache(maxsize=4096)
def _can_tell_from_int(code: types.CodeType) -> bool:
    """Whether the code asks for a type or an identity, other than with `is None`."""
    if code.co_qualname.startswith("__create_fn__"):  # A dataclass's methods ask only about itself.
        return False
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        is_after_none = before.opname == "LOAD_CONST" and before.argval is None
        if step.opname == "MATCH_CLASS" or (step.opname == "IS_OP" and not is_after_none):
            return True
        is_device_type = step.argval == "type" and step.opname != "LOAD_GLOBAL"
        if step.opcode in dis.hasname and step.argval in _REVEALING_NAMES and not is_device_type:
            return True
    return False
