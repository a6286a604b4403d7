"""A copy of a module and its arguments. It shares only the tensors that the call leaves unchanged.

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
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

import torch

from warmpipe.errors import WarmpipeError
from warmpipe.graph.call import Arguments, Call
from warmpipe.graph.containers import Contents, overwrite
from warmpipe.graph.device import gpu_memory
from warmpipe.graph.eager import writes
from warmpipe.graph.eager.cleanup import SharedState, holds_stand_in
from warmpipe.graph.eager.numbers import NumberTable, RuntimeNumber, pinned
from warmpipe.graph.errors import BadCall, ModelFault, Opaque, OutOfMemory, Unsupported, summary
from warmpipe.graph.fingerprint import packed
from warmpipe.graph.fingerprint.modules import ModuleWalker
from warmpipe.graph.fingerprint.passthrough import Forward, bypassed, is_class_forward, see_through
from warmpipe.graph.fingerprint.values import InTuple, Place, slot_names
from warmpipe.graph.ranks import groups, stand_ins
from warmpipe.graph.results import state
from warmpipe.graph.torch_compat import internals
from warmpipe.keys.matching import mapping_differences

_CALLS_TO_SETTLE = 2


class Shadow:
    """A copy of one call's module and arguments.

    `replacements` holds (original, replacement) pairs. The copy uses each replacement where the
    module or the arguments had the original.
    """

    def __init__(self, call: Call, replacements: Iterable[tuple[object, object]] = ()) -> None:
        fingerprint = self._fingerprint = call.fingerprint
        described = fingerprint.conventions.walker()
        described.walk_root(fingerprint.module, fingerprint.forward)
        instances = described.watched.objects + call.arguments.walker.watched.objects
        self._copier = _Copier({*map(id, instances)}, described.stand_ins)
        self._written = sorted(call.written)
        for name in self._written:
            filled = call.arguments.tensors[name]
            self._copier.remember(filled, internals.clone_with_strides(filled))
        for original, replacement in replacements:
            self._copier.remember(original, replacement)
        self.module: torch.nn.Module = self._copier.copy(fingerprint.module)
        self.forward = self._copier.copy(fingerprint.forward)
        named = self._copier.copy(call.arguments.named)
        self.arguments = Arguments(fingerprint, named, call.arguments.positional)
        self._holders = state.of_module(self._copier.copies_among(described.holders))
        self._number_places = fingerprint.number_places | call.arguments.walker.numbers
        for name, (holder, key) in self._number_places.items():
            if torch.is_tensor(holder[key]):  # A tensor that the conventions treat as a number.
                self._copier.copy(holder)[key] = call.request.numbers[name]
        self.held: set[int] = set()
        """The ids of the objects that outlive the call. `forbidding_side_effects` sets it."""

    def run(self) -> Any:
        """Returns the output with the changes to state. It undoes all but those in place."""
        return self._run(self.arguments)

    def run_on(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        """Runs the call with other tensors in its arguments."""
        filled = {
            name: internals.clone_with_strides(tensors[name])
            for name in self._written
            if name in tensors
        }
        named = with_tensors(self.arguments, {**tensors, **filled})
        return self._run(Arguments(self._fingerprint, named, self.arguments.positional))

    def require_stable_state(self, output: object, tensors: Mapping[str, torch.Tensor]) -> None:
        """Raises `ModelFault` if the module's state keeps growing, so that no graph would last."""
        before = state.StateWatch(self._holders)
        try:
            for _ in range(_CALLS_TO_SETTLE):
                if not (layouts := state.layouts_in_module(output)):
                    return
                state.apply(state.in_module(output), self._holders)
                with self.forbidding_side_effects(NumberTable({})):
                    output = run_eagerly(lambda: self.run_on(tensors))
                if state.layouts_in_module(output).items() <= layouts.items():
                    return
        except BadCall:
            return  # The call can't follow itself, as with a video's first frame.
        finally:
            before.undo()
        raise side_effect(next(iter(state.layouts_in_module(output))))

    def _run(self, arguments: Arguments) -> Any:
        watch = state.StateWatch(self._holders | arguments.walker.holders)
        output = arguments.pass_to(self.forward)
        return state.beside(output, watch.undo(), arguments, self._written)

    def take_weights(self, call: Call, values: list[torch.Tensor]) -> Call:
        """Makes the copy use `values` as its weights. Returns the call with those weights."""
        weights = [*map(alias, call.weights, values)]
        self._copier.replace(dict(zip(map(id, call.weights), weights, strict=True)))
        return dataclasses.replace(call, weights=weights)

    @contextlib.contextmanager
    def using(
        self, weights: list[tuple[torch.Tensor, torch.Tensor]], numbers: Mapping[str, float]
    ) -> Iterator[None]:
        """Temporarily uses these numbers, and the new values from (weight, values) pairs."""
        pairs = [(real, alias(real, values)) for real, values in weights]
        places = {name: self._place_of(name) for name in numbers}
        before = {name: at.read() for name, at in places.items() if at.read() != numbers[name]}
        self._copier.replace({id(real): other for real, other in pairs})
        try:
            for name in before:
                places[name].holder[places[name].key] = numbers[name]
            yield
        finally:
            self._copier.replace({id(other): real for real, other in pairs})
            for name, value in before.items():
                places[name].holder[places[name].key] = value

    def _place_of(self, number: str) -> Place:
        return self._in_copy(self._number_places[number])

    def _in_copy(self, place: Place) -> Place:
        holder, key = place
        if type(holder) is InTuple:
            return Place(InTuple(self._in_copy(holder.place)), key)
        return Place(self._copier.copy(holder), key)

    def lift(self, table: NumberTable, names: list[str]) -> None:
        """Replaces the named numbers with `RuntimeNumber`s, and pins all others to their values."""
        table.skips_scaling_by_one = self._fingerprint.conventions.skips_scaling_by_one
        for name in table:
            holder, key = self._place_of(name)
            if name in names and not isinstance(holder, tuple):
                holder[key] = RuntimeNumber(table, name)
            else:
                table.pin(name)

    @contextlib.contextmanager
    def forbidding_side_effects(self, table: NumberTable) -> Iterator[None]:
        """Raises `ModelFault` if the block changes any state, and undoes this thread's writes."""
        before = self._describe()
        numbers = {path: place.read() for path, place in before.numbers.items()}
        tensors = {path: id(place.read()) for path, place in before.tensors.items()}
        containers = [*before.user_classes, *filter(_is_writable, before.watched.containers)]
        saved = [Contents(container) for container in containers]
        is_alone = not writes.has_other_threads()
        # Other threads may write to what was not copied, so our own writes to that are tracked.
        shared = {id(c): c for c in containers if not (is_alone or self._copier.has_made(c))}
        modules = [] if is_alone else [namespace for namespace, _ in before.watched.variables]
        shared_state = SharedState(before.watched, before.library_code)
        tracked = {id(each): each for each in (*shared.values(), *modules)}
        # A library's table must not keep what the stand-ins for other ranks have answered.
        tables = shared_state.containers() if groups.world() else []
        own = writes.WriteTracker([*tracked.values(), *tables])
        self.held = {*map(id, before.watched.containers), *map(id, before.watched.objects)}
        collectives: stand_ins.Calls = []
        try:
            with stand_ins.alone() as collectives, own.watched():
                yield
            changed = self._first_change(before, numbers, tensors, table)
        finally:
            # Undo our tracked writes, then any stand-ins, then all that can't be another thread's.
            undone = [
                change
                for change in own.changes
                if collectives or id(change.before.container) in tracked
            ]
            for change in reversed(undone):
                change.before.undo(change.after)
            left = shared_state.clean(with_variables=is_alone)
            others_wrote = _restore(saved, shared.keys())
        if changed and others_wrote and not undone:
            raise Opaque(f"another thread changed {changed} while the module was being traced")
        if target := changed or left:
            raise side_effect(target)
        if collectives and undone:
            raise side_effect("a table of a library")

    def _describe(self) -> ModuleWalker:
        walker = self._fingerprint.conventions.walker()
        walker.walk_root(self.module, self.forward)
        walker.floats_are_inputs = walker.is_in_arguments = True
        for name, value in self.arguments.named.items():
            walker.walk(value, f"the argument {name}", Place(self.arguments.named, name))
        walker.walk_remainder()
        return walker

    def _first_change(
        self, before: ModuleWalker, numbers: dict[str, Any], ids: dict[str, int], table: NumberTable
    ) -> str | None:
        """Names a place that has changed. `numbers` and the tensors' `ids` are the old values."""
        names = {self._place_of(name).address(): name for name in self._number_places}
        for path, place in before.numbers.items():
            with contextlib.suppress(LookupError):  # A removed number shows in the facts below.
                name = names.get(place.address())
                if not _is_unchanged(place.read(), numbers[path], name, table):
                    return path
                if not isinstance(place.holder, tuple):
                    place.holder[place.key] = numbers[path]
        for name, value in self.arguments.named.items():
            if type(value) is RuntimeNumber:
                self.arguments.named[name] = table.concrete[name]
        try:
            after = self._describe()
        except Unsupported as error:
            # The call stored a traced value or added a hook. The message starts with the place.
            return re.split(" (?:is|has) ", str(error))[0]
        now = {path: id(place.read()) for path, place in after.tensors.items()}
        changes = [*mapping_differences(before.facts, after.facts), *mapping_differences(ids, now)]
        return changes[0].field if changes else None


class StopRun(BaseException):
    """Ends an eager run early. A model's `except Exception` can't catch it."""


def run_eagerly(run: Callable[[], object]) -> object:
    """Runs a module's own code on this rank alone. It may raise `BadCall` or `OutOfMemory`."""
    try:
        with bypassed(), stand_ins.alone():
            return run()
    except WarmpipeError:
        raise
    except Exception as error:
        if gpu_memory.is_lacking(error):
            raise OutOfMemory.of("the eager run that checks its graph") from error
        raise BadCall(f"the call fails in eager code: {summary(error)}") from error


def with_tensors(arguments: Arguments, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Returns a copy of the arguments, by name, that has these tensors in the place of its own."""
    copier = _Copier({*map(id, arguments.walker.watched.objects)}, {})
    for name, tensor in tensors.items():
        copier.remember(arguments.tensors[name], tensor)
    named: dict[str, Any] = copier.copy(arguments.named)
    return named


def lasting(call: Call, weight: torch.Tensor) -> torch.Tensor:
    """The weight's values in memory that outlasts the call: a copy, if its own is only lent."""
    is_lent = call.fingerprint.has_lent_weights
    return internals.clone_with_strides(weight) if is_lent else weight


def alias(weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Returns a tensor like `weight` in the memory of `values`. `module.to` won't change it."""
    made = values.detach()
    if type(weight) is torch.nn.Parameter:
        made = torch.nn.Parameter(made, requires_grad=False)
    vars(made).update(vars(weight))
    return made


def side_effect(target: str) -> ModelFault:
    return ModelFault(f"it has a side effect: it changes {target}")


def _is_unchanged(now: Any, before: float, name: str | None, table: NumberTable) -> bool:
    if type(now) is RuntimeNumber and now.without_undone_scale() == name:
        return True
    if name in table.concrete:
        table.pin(name)
    value = pinned(now)
    return type(value) is type(before) and math.isclose(value, before, rel_tol=1e-12)


def _restore(saved: list[Contents], shared: Set[int]) -> bool:
    """Puts containers back. Returns whether it left one of `shared` as another thread wrote it."""
    others_wrote = False
    for before in saved:
        now = before.now()
        if before.is_same(now):
            continue
        if id(before.container) in shared and not holds_stand_in(now.objects()):
            others_wrote = True
        else:
            before.undo(now)
    return others_wrote


def _is_writable(container: object) -> bool:
    return not isinstance(container, types.MappingProxyType | frozenset)


class _Copier:
    """Deep-copies containers, and the instances that the fingerprint looked into, but no tensor."""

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
            forward = attributes.get("forward")
            if isinstance(result, torch.nn.Module) and is_class_forward(forward, result):
                del attributes["forward"]  # It is a cycle, which would keep the weights alive.
        for name in slot_names(cls):
            if hasattr(value, name):
                object.__setattr__(result, name, self.copy(getattr(value, name)))
        return result

    def _copy_items(self, source: Any, target: Any) -> None:
        if isinstance(source, dict):
            overwrite(target, {key: self.copy(item) for key, item in list(source.items())})
        elif isinstance(source, list | collections.deque):
            for index, item in enumerate(list(source)):
                target[index] = self.copy(item)

    def replace(self, values: Mapping[int, Any]) -> None:
        """Replaces values in all dicts that were copied. `values` maps old ids to new values."""
        for _, made in self._copies.values():
            if isinstance(made, dict):
                found = {key: values[id(v)] for key, v in dict.items(made) if id(v) in values}
                overwrite(made, found)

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
