"""Notes what one call of a pipeline asks of its components.

A node puts these needs in its record, and a builder compares them with those of its own calls.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from warmpipe.errors import WarmpipeError
from warmpipe.graph.call import Call, Signature
from warmpipe.graph.device.switches import dtype_name
from warmpipe.graph.fingerprint.parameters import Parameters
from warmpipe.graph.fingerprint.values import Place
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.integrations.notation import Called, Need, Shape, stand_in
from warmpipe.keys.encoding import canonical, sha256
from warmpipe.keys.explain import shortened
from warmpipe.keys.key import Key
from warmpipe.keys.parts_entry import without_paths
from warmpipe.serving.options import AttachOptions

_MAX_DEPTH = 8
_MAX_NEEDS = 1000

current = contextvars.ContextVar["Asked | None"]("what the pipeline's call asks", default=None)


class Asked:
    """The calls of components so far. It holds no argument and no weight."""

    def __init__(self) -> None:
        self.needs: dict[Need, None] = {}
        """In the order of their first calls."""
        self.keys: dict[Signature, Key] = {}
        self.numbers: dict[str, float] = {}
        """The last value of each run-time number."""
        self.scales: dict[str, list[Place]] = {}
        """By component, where its module keeps the numbers that `Need.zeros` is about."""
        self.own_code: dict[str, set[str]] = {}
        """By component, the names of the user's classes and functions in it."""
        self.refusals: dict[str, str] = {}
        """By component, why a call could not ask for any graph."""
        self.revisions: dict[str, str] = {}
        """By component, a digest of its revision."""
        self.options: dict[str, AttachOptions] = {}
        """By component, those of the attachment that served it. Pipelines may share components."""
        self._component, self._reason, self._zeros = "", "", 0
        self._digests: set[str] = set()
        self._is_whole = False

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    @contextlib.contextmanager
    def calling(
        self, component: str, options: AttachOptions, forward: Any, args: Any, kwargs: Any
    ) -> Iterator[None]:
        """Surrounds one call of a component."""
        if self._component:  # One component calls another, whose graphs are like its parts.
            yield
            return
        try:
            call = repr(_called(component, forward, args, kwargs))
        except Exception:  # Such as a nested tensor, which has no shape. The call must go on.
            call = f"{component}(...)"
        self._component, self._reason, self._zeros = component, "", 0
        self._digests, self._is_whole = set(), False
        self.options[component] = options
        try:
            yield
            self._add(call)
        except WarmpipeError:  # A miss that raises. After any other error, nothing was served.
            self._add(call)
            raise
        finally:
            self._component = ""

    def note(self, call: Call, *, is_part: bool) -> None:
        """Notes a described call. The key of a whole component stands for those of its parts."""
        fingerprint, numbers = call.fingerprint, call.request.numbers
        scales = [name for name in fingerprint.numbers if _is_scale(name, numbers[name])]
        zeros = sum((numbers[name] == 0) << bit for bit, name in enumerate(scales))
        if not self._is_whole:
            self._digests.add(_digest(call.signature[0], zeros))
        if not (is_part or self._is_whole):
            self._is_whole, self._zeros = True, zeros
            self.scales[self._component] = [fingerprint.number_places[name] for name in scales]
        self.numbers |= numbers
        self.revisions[self._component] = sha256(canonical(call.request.key.model.revision))[:8]
        if call.signature not in self.keys:
            self.keys[call.signature] = call.request.key
            names = map(_name_of, fingerprint.described_code)
            self.own_code.setdefault(self._component, set()).update(names)

    def refuse(self, reason: WarmpipeError) -> None:
        self._reason = self._reason or str(reason)

    def _add(self, call: str) -> None:
        if not self._digests and self._reason:
            self.refusals[self._component] = self._reason
        elif self._digests and len(self.needs) < _MAX_NEEDS:
            why = "" if self._is_whole else shortened(without_paths(self._reason), 160)
            is_shared = self.options[self._component].share_revisions
            revision = "" if is_shared else self.revisions[self._component]
            self.needs[Need(call, tuple(sorted(self._digests)), self._zeros, revision, why)] = None


def _name_of(code: Any) -> str:
    """The name of a class or a function. A method goes by its class."""
    name = code.__qualname__ if isinstance(code, type) else code.co_qualname
    return str(name.rpartition("<locals>.")[2].partition(".")[0])


def _is_scale(name: str, value: float) -> bool:
    """Whether code may branch on the number. peft's layers only multiply by their `scaling`."""
    return type(value) is float and ".scaling[" not in name


def _called(component: str, forward: Any, args: Any, kwargs: dict[str, Any]) -> Called:
    parameters = _parameters(forward)
    names = parameters.names(len(args))
    named = {
        name: _argument(name, value)
        for name, value in kwargs.items()
        if name.isidentifier() and not parameters.is_default(name, value)
    }
    return Called(component, tuple(map(_argument, names, args)), named)


@functools.lru_cache(maxsize=64)
def _parameters(forward: Any) -> Parameters:
    """Those of a class's `forward`, without `self`."""
    return Parameters(functools.partial(forward, None), CONVENTIONS.walker.packages)


def _argument(name: str, value: Any) -> Any:
    """A timestep that is a plain number differs at each step, and any one stands for them all."""
    if name in CONVENTIONS.timestep_arguments and type(value) in (int, float):
        return type(value)(1)
    return _described(value)


@functools.lru_cache(maxsize=1024)
def _digest(encoded_key: bytes, zeros: int) -> str:
    key = msgspec.json.decode(encoded_key, type=Key)
    model, module = key.model, key.module
    asked = model.component, model.force_upcast, module.class_name, module.structure, key.call
    return sha256(canonical([*asked, key.recipe.mode, f"{zeros:x}"]))[:8]


def _described(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """The value without the user's data. What can't be made again is an ellipsis."""
    if isinstance(value, torch.Tensor):
        shape = Shape(dtype_name(value.dtype), tuple(value.shape))
        return Called("cpu", (shape,)) if value.is_cpu and torch.cuda.is_initialized() else shape
    if type(value) is float:
        return stand_in(value)
    if value is None or type(value) in (bool, int):
        return value
    if depth and type(value) in (list, tuple):
        return type(value)(_described(item, depth - 1) for item in value)
    if depth and type(value) is dict and all(type(name) is str for name in value):
        return {name: _described(item, depth - 1) for name, item in value.items()}
    return _UNKNOWN


class _Unknown:
    def __repr__(self) -> str:
        return "..."


_UNKNOWN = _Unknown()
