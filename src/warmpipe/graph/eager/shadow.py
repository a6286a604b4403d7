"""A copy of a module and its arguments that shares their tensors and nothing else.

Tracing runs on the copy, so other threads never see a half-traced module, and a side effect is
found without reaching the user's objects.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import math
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from warmpipe.errors import WarmpipeError
from warmpipe.graph.call import Arguments, Call
from warmpipe.graph.device import gpu_memory
from warmpipe.graph.eager import writes
from warmpipe.graph.eager.cleanup import Surroundings, holds_stand_in
from warmpipe.graph.eager.numbers import Ledger, RuntimeNumber, pinned
from warmpipe.graph.errors import BadCall, ModelFault, Opaque, OutOfMemory, Unsupported, summary
from warmpipe.graph.fingerprint import packed
from warmpipe.graph.fingerprint.modules import ModuleWalker
from warmpipe.graph.fingerprint.passthrough import Forward, bypassed, is_class_forward, see_through
from warmpipe.graph.fingerprint.values import Place, slot_names
from warmpipe.graph.results import state
from warmpipe.graph.results.outputs import Changed
from warmpipe.graph.torch_compat import internals
from warmpipe.keys.matching import mapping_differences


class Shadow:
    """The copy of one call. Of each pair in `twins`, it has the second in the first's place."""

    def __init__(self, call: Call, twins: Iterable[tuple[object, object]] = ()) -> None:
        fingerprint = call.fingerprint
        self._new_walker = fingerprint.conventions.walker
        described = self._new_walker()
        described.walk_root(fingerprint.module, fingerprint.forward)
        instances = described.watched.objects + call.arguments.walker.watched.objects
        self._copier = _Copier({*map(id, instances)}, described.stand_ins)
        for original, twin in twins:
            self._copier.remember(original, twin)
        self.module: torch.nn.Module = self._copier.copy(fingerprint.module)
        self.forward = self._copier.copy(fingerprint.forward)
        named = self._copier.copy(call.arguments.named)
        self.arguments = Arguments(fingerprint, named, call.arguments.positional)
        self._fingerprint = fingerprint
        self._holders = state.of_module(self._copier.copies_among(described.holders))
        self._number_places = fingerprint.number_places | call.arguments.walker.numbers
        self._skips_scaling_by_one = fingerprint.conventions.skips_scaling_by_one
        for name, (holder, key) in self._number_places.items():
            if torch.is_tensor(holder[key]):  # Its conventions take it for a number.
                self._copier.copy(holder)[key] = call.request.numbers[name]
        self.held: set[int] = set()
        """While side effects are forbidden, the ids of the containers that outlive the call."""

    def run(self) -> Any:
        """The call's output, with any state that it may leave. That is taken back."""
        return self._run(self.arguments)

    def run_on(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        """Runs the call with other tensors in its arguments."""
        return self._run(self._arguments_with(tensors))

    def require_settling(self, output: object, tensors: Mapping[str, torch.Tensor]) -> None:
        """Raises `ModelFault` if what a call has put into the module changes again in the next."""
        if not (places := state.filled_in_module(output)):
            return
        assert isinstance(output, Changed)
        undo = state.StateWatch(self._holders)
        own = [change for change in output.changes if change[0] in self._holders]
        state.apply(Changed(None, tuple(own)), self._holders)
        try:
            with self.forbidding_side_effects(Ledger({})):
                again = run_eagerly(lambda: self.run_on(tensors))
        finally:
            undo.with_changes(None)
        if state.filled_in_module(again):
            raise side_effect(places[0])

    def _arguments_with(self, tensors: Mapping[str, torch.Tensor]) -> Arguments:
        arguments = self.arguments
        copier = _Copier({*map(id, arguments.walker.watched.objects)}, {})
        for name, tensor in tensors.items():
            copier.remember(arguments.tensors[name], tensor)
        return Arguments(self._fingerprint, copier.copy(arguments.named), arguments.positional)

    def _run(self, arguments: Arguments) -> Any:
        watch = state.StateWatch(self._holders | arguments.walker.holders)
        return watch.with_changes(arguments.pass_to(self.forward))

    def take_weights(self, call: Call, values: list[torch.Tensor]) -> Call:
        """Has these values in the place of the call's weights. Returns the call that it then is."""
        weights = [*map(alias, call.weights, values)]
        self._copier.replace(dict(zip(map(id, call.weights), weights, strict=True)))
        return dataclasses.replace(call, weights=weights)

    @contextlib.contextmanager
    def having(
        self, weights: list[tuple[torch.Tensor, torch.Tensor]], numbers: Mapping[str, float]
    ) -> Iterator[None]:
        """Meanwhile it has these numbers, and the second of each pair in the first's place."""
        twins = [(real, alias(real, values)) for real, values in weights]
        places = {name: self._own(self._number_places[name]) for name in numbers}
        before = {name: at.read() for name, at in places.items() if at.read() != numbers[name]}
        self._copier.replace({id(real): twin for real, twin in twins})
        try:
            for name in before:
                places[name].holder[places[name].key] = numbers[name]
            yield
        finally:
            self._copier.replace({id(twin): real for real, twin in twins})
            for name, value in before.items():
                places[name].holder[places[name].key] = value

    def _own(self, place: Place) -> Place:
        return Place(self._copier.copy(place.holder), place.key)

    def lift(self, ledger: Ledger, names: list[str]) -> None:
        """Puts stand-ins in the place of those numbers, and pins all others."""
        ledger.skips_scaling_by_one = self._skips_scaling_by_one
        for name in ledger:
            original = self._number_places[name]
            holder = self._copier.copy(original.holder)
            if name in names and not isinstance(holder, tuple):
                holder[original.key] = RuntimeNumber(ledger, name)
            else:
                ledger.pin(name)

    @contextlib.contextmanager
    def forbidding_side_effects(self, ledger: Ledger) -> Iterator[None]:
        """Raises `ModelFault` if state changes, and undoes what this thread wrote."""
        before = self._describe()
        numbers = {path: place.read() for path, place in before.numbers.items()}
        tensors = {path: id(place.read()) for path, place in before.tensors.items()}
        boxes = [*before.user_classes, *filter(_is_writable, before.watched.containers)]
        saved = [(box, writes.contents(box)) for box in boxes]
        is_alone = not writes.has_other_threads()
        shared = (
            {} if is_alone else {id(box): box for box in boxes if not self._copier.has_made(box)}
        )
        modules = [] if is_alone else [namespace for namespace, _ in before.watched.variables]
        own = writes.OwnWrites([*shared.values(), *modules])
        surroundings = Surroundings(before.watched, before.library_code)
        self.held = {*map(id, before.watched.containers), *map(id, before.watched.objects)}
        try:
            with own.watched():
                yield
            changed = self._first_change(before, numbers, tensors, ledger)
        finally:
            for change in reversed(own.changes):
                change.undo()
            left = surroundings.clean(with_variables=is_alone)
            is_disturbed = False
            for box, old in saved:
                if writes.are_same(old, now := writes.contents(box)):
                    continue
                if id(box) in shared and not holds_stand_in(now):
                    is_disturbed = True
                else:
                    writes.Change(box, old, now).undo()
        if changed and is_disturbed and not own.changes:
            raise Opaque(f"another thread changed {changed} while the module was being traced")
        if target := changed or left:
            raise side_effect(target)

    def _describe(self) -> ModuleWalker:
        walker = self._new_walker()
        walker.walk_root(self.module, self.forward)
        walker.floats_are_inputs = True
        for name, value in self.arguments.named.items():
            walker.walk(value, f"the argument {name}", Place(self.arguments.named, name))
        walker.walk_remainder()
        return walker

    def _first_change(
        self, before: ModuleWalker, numbers: dict[str, Any], tensors: dict[str, int], ledger: Ledger
    ) -> str | None:
        names = {
            (id(self._copier.copy(s.holder)), s.key): n for n, s in self._number_places.items()
        }
        for path, place in before.numbers.items():
            with contextlib.suppress(LookupError):  # A removal shows in the facts.
                name = names.get((id(place.holder), place.key))
                if not _is_unchanged(place.read(), numbers[path], name, ledger):
                    return path
                if not isinstance(place.holder, tuple):
                    place.holder[place.key] = numbers[path]
        for name, value in self.arguments.named.items():
            if type(value) is RuntimeNumber:
                self.arguments.named[name] = ledger.concrete[name]
        try:
            after = self._describe()
        except Unsupported as error:
            # It stored a traced value there, or added a hook.
            return re.split(" (?:is|has) ", str(error))[0]
        now = {path: id(place.read()) for path, place in after.tensors.items()}
        changes = [
            *mapping_differences(before.facts, after.facts),
            *mapping_differences(tensors, now),
        ]
        return changes[0].field if changes else None


def run_eagerly(run: Callable[[], object]) -> object:
    """Runs a module's own code, and tells its failures from this machine's."""
    try:
        with bypassed():
            return run()
    except WarmpipeError:
        raise
    except Exception as error:
        if gpu_memory.is_lacking(error):
            raise OutOfMemory.of("the eager run that checks its graph") from error
        raise BadCall(f"the call fails in eager code: {summary(error)}") from error


def alias(weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A tensor like the weight in the memory of `values`. No cast of a module reaches it."""
    made = values.detach()
    if type(weight) is torch.nn.Parameter:
        made = torch.nn.Parameter(made, requires_grad=False)
    vars(made).update(vars(weight))
    return made


def side_effect(target: str) -> ModelFault:
    return ModelFault(f"it has a side effect: it changes {target}")


def _is_unchanged(now: Any, before: float, name: str | None, ledger: Ledger) -> bool:
    if type(now) is RuntimeNumber and now.undone() == name:
        return True
    if name in ledger.concrete:
        ledger.pin(name)
    value = pinned(now)
    return type(value) is type(before) and math.isclose(value, before, rel_tol=1e-12)


def _is_writable(container: object) -> bool:
    return not isinstance(container, types.MappingProxyType | frozenset)


def _fill(mapping: dict[Any, Any], items: Any) -> None:
    """Bypasses a subclass's `__setitem__`, which may refuse or do more."""
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    for key, value in items:
        base.__setitem__(mapping, key, value)


class _Copier:
    """Copies containers, and the instances that the fingerprint looked into."""

    def __init__(self, instances: set[int], stand_ins: Mapping[int, Forward]) -> None:
        self._instances = instances
        self._stand_ins = stand_ins
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._made: set[int] = set()

    def copy(self, value: Any) -> Any:
        value = see_through(value)
        value = self._stand_ins.get(id(value), value)
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        cls = type(value)
        if id(value) in self._instances:
            return self._instance(value)
        if cls in (dict, collections.OrderedDict, collections.defaultdict, list, collections.deque):
            result = self.remember(value, copy.copy(value))
            self._copy_items(value, result)
            return result
        if isinstance(value, torch.Tensor) and packed.parts(value) is not None:
            return self.remember(value, packed.twin(value, self.copy))
        if cls is set or cls.__name__ == "ndarray":
            return self.remember(value, value.copy())
        if cls is tuple:
            return tuple(map(self.copy, value))
        if isinstance(value, tuple) and hasattr(cls, "_make"):
            return cls._make(map(self.copy, value))
        if cls is types.MethodType:
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if cls is functools.partial:
            return cls(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        return value

    def _instance(self, value: Any) -> Any:
        cls = type(value)
        base: Any = next(
            b
            for b in cls.__mro__
            if b.__module__ in ("builtins", "collections", "types") and b.__name__ in _BASES
        )
        result = self.remember(value, base.__new__(cls))
        if isinstance(value, list):
            list.extend(result, value)
        self._copy_items(value, result)
        if hasattr(value, "__dict__"):
            attributes = self.remember(vars(value), vars(result))
            attributes.update({name: self.copy(item) for name, item in vars(value).copy().items()})
            for slot in (internals.CALL_SLOT, internals.STATE_SLOT):
                attributes.pop(slot, None)
            if isinstance(result, torch.nn.Module) and is_class_forward(
                attributes.get("forward"), result
            ):
                del attributes["forward"]  # Only a garbage collection would free that cycle.
        for name in slot_names(cls):
            if hasattr(value, name):
                object.__setattr__(result, name, self.copy(getattr(value, name)))
        return result

    def _copy_items(self, source: Any, target: Any) -> None:
        if isinstance(source, dict):
            _fill(target, [(key, self.copy(item)) for key, item in list(source.items())])
        elif isinstance(source, list | collections.deque):
            for index, item in enumerate(list(source)):
                target[index] = self.copy(item)

    def replace(self, values: Mapping[int, Any]) -> None:
        """Replaces values, by their ids, in the dicts that it has made."""
        for _, made in self._copies.values():
            if isinstance(made, dict):
                _fill(made, [(k, values[id(v)]) for k, v in dict.items(made) if id(v) in values])

    def has_made(self, value: object) -> bool:
        return id(value) in self._made

    def copies_among(self, originals: Mapping[str, Any]) -> dict[str, Any]:
        known = self._copies
        return {name: known[id(each)][1] for name, each in originals.items() if id(each) in known}

    def remember(self, original: Any, duplicate: Any) -> Any:
        self._copies[id(original)] = original, duplicate
        self._made.add(id(duplicate))
        return duplicate


_BASES = ("OrderedDict", "defaultdict", "dict", "list", "SimpleNamespace", "object")
