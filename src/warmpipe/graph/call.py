"""Describes a module's calls: the key that each asks for, and the tensors that its graph takes."""

import copy
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from warmpipe.graph.device import switches
from warmpipe.graph.device.machine import machine_key
from warmpipe.graph.device.switches import dtype_name
from warmpipe.graph.errors import Opaque, Unsupported, Watched
from warmpipe.graph.fingerprint.fingerprint import Fingerprint, Undescribable
from warmpipe.graph.fingerprint.modules import Conventions, ModuleWalker
from warmpipe.graph.fingerprint.passthrough import Forward, patch_of
from warmpipe.graph.fingerprint.values import Place
from warmpipe.graph.torch_compat import internals
from warmpipe.keys import conditions
from warmpipe.keys.encoding import canonical
from warmpipe.keys.key import CallKey, Key, MachineKey, ModelKey, Request, TensorKey
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.recipe import Mode, recipe_for

Signature = tuple[bytes, torch.device]
Identity = tuple[Signature, tuple[float, ...]]

_CPU = torch.device("cpu")
_EXACT_IN_FLOAT64 = 2**53
_CONSTANTS = (str, type(None), bool, int)
_BEFORE_STRIDES = "strides"
BEFORE_INTS = " with the ints "
_MODES = ("is_grad_enabled", "is_inference_mode_enabled")


class Arguments:
    """A call's arguments by name, with the tensors and run-time numbers in them."""

    def __init__(
        self,
        fingerprint: Fingerprint,
        named: dict[str, Any],
        positional: list[str],
        known: tuple[dict[str, torch.Tensor], dict[str, float]] | None = None,
    ) -> None:
        """If the tensors and numbers are `known`, the arguments are walked only when needed."""
        self._fingerprint, self.named, self.positional = fingerprint, named, positional
        self._walker: ModuleWalker | None = None
        self.tensors, self.numbers = known or (
            {name: self.walker.tensors[name].read() for name in sorted(self.walker.tensors)},
            {name: place.read() for name, place in self.walker.numbers.items()},
        )

    @property
    def walker(self) -> ModuleWalker:
        """The description of the arguments."""
        if self._walker:
            return self._walker
        fingerprint, named = self._fingerprint, self.named
        walker = fingerprint.conventions.walker()
        walker.floats_are_inputs = walker.is_in_arguments = True
        timesteps = fingerprint.conventions.timestep_arguments
        for name, value in sorted(named.items()):
            if name in timesteps and type(value) is int and abs(value) < _EXACT_IN_FLOAT64:
                walker.add_number(name, Place(named, name))
            elif not fingerprint.parameters.is_default(name, value):
                walker.walk(value, name, Place(named, name))
            if isinstance(value, dict) and name in self.positional:
                # A decorator may look into a dict only when it is passed by keyword.
                walker.facts[name] += " by position"
        walker.mentioned |= fingerprint.mentioned
        walker.walk_remainder()
        for name in walker.packed:
            raise Unsupported(f"the argument {name} is quantized or a tensor subclass")
        for name in walker.groups:
            raise Unsupported(f"the argument {name} is a process group")
        # Code can tell, with `is` or by a write, that an argument is part of the module.
        tensors = {path: place.read() for path, place in walker.tensors.items()}
        for path, own in fingerprint.paths_of(tensors | walker.holding).items():
            walker.facts[f"{path} is"] = f"self.{own}"
            walker.tensors.pop(path, None)
        self._walker = walker
        return walker

    def layout(self, tensors: Mapping[str, torch.Tensor]) -> str:
        """What eager code may depend on that no key holds: above all, these sizes and strides."""
        sizes = [str(list(tensor.shape)) for tensor in tensors.values()]
        strides = [str(list(tensor.stride())) for tensor in tensors.values()]
        modes = [m for m in _MODES if m in self.walker.mentioned and getattr(torch, m)()]
        kinds = [f"parameter {name}" for name, t in tensors.items() if type(t) is not torch.Tensor]
        return " ".join([*sizes, *modes, _BEFORE_STRIDES, *strides, *kinds])

    def object_at(self, path: str) -> object:
        return self.walker.holding[path]

    def tensor_keys(self) -> dict[str, TensorKey]:
        return {
            name: TensorKey([dtype_name(t.dtype)], list(t.shape), t.device.type)
            for name, t in self.tensors.items()
        }

    def pass_to(self, forward: Forward) -> Any:
        keywords = {
            name: value for name, value in self.named.items() if name not in self.positional
        }
        return forward(*(self.named[name] for name in self.positional), **keywords)


@dataclasses.dataclass
class Call:
    """One call: the request that it makes of the cache, and the tensors that a graph takes."""

    request: Request
    signature: Signature
    """What calls share that differ only in the values of their tensors and numbers."""
    layout: str
    """The sizes and strides of its tensors, as `Arguments.layout` writes them."""
    fingerprint: Fingerprint
    arguments: Arguments
    weights: list[torch.Tensor]
    module: torch.nn.Module
    """The call keeps it alive, which the fingerprint does not."""
    lineage: object
    """The same for all calls of a module, and of the modules that began as its equals."""
    written: frozenset[str] = frozenset()
    """The arguments' tensors that it fills in place. A trial finds them, and a graph lists them."""
    written_in_module: frozenset[str] = frozenset()
    """The module's holders that a trial wrote to. Some code writes only while it is not traced."""
    known_results: dict[bytes, list[torch.Tensor]] = dataclasses.field(
        default_factory=dict, init=False
    )
    """By package, what a graph gave for this very call when its build checked it."""
    answer: Callable[[], object] | None = dataclasses.field(default=None, init=False)
    """Returns or raises as eager code did, if a comparison's run has to stand as the call."""
    has_garbage: bool = dataclasses.field(default=False, init=False)
    """Whether its comparison has made a shadow, whose reference cycles hold the weights."""
    has_had_effects: bool = dataclasses.field(default=False, init=False)
    """Whether its graph has begun to write state or to talk to other ranks."""

    @property
    def device(self) -> torch.device:
        return self.signature[1]

    @property
    def steady_numbers(self) -> tuple[float, ...]:
        """The run-time numbers, less the timestep, which changes at every step."""
        timesteps = self.fingerprint.conventions.timestep_arguments
        return tuple(value for name, value in self.request.numbers.items() if name not in timesteps)

    @property
    def identity(self) -> Identity:
        """The signature and the steady numbers, which all steps of one schedule share."""
        return self.signature, self.steady_numbers

    def meets(self, manifest: Manifest) -> bool:
        """Whether the call meets the conditions of an entry that has its signature."""
        if not (needed := self.fingerprint.readings.unmet(manifest)):
            return True
        values = self.request.variables
        return all(conditions.holds(condition, values) for condition in needed)

    def named_inputs(self) -> list[tuple[str, torch.Tensor]]:
        """The arguments' tensors and the weights, each with its name in messages."""
        given = [(f"the argument {name}", t) for name, t in self.arguments.tensors.items()]
        return [*given, *zip(self.fingerprint.weight_names, self.weights, strict=True)]

    def with_arguments(self, changes: dict[str, Any]) -> "Call":
        """The same call, with other tensors in some of its arguments."""
        named = self.arguments.named | changes
        arguments = Arguments(self.fingerprint, named, self.arguments.positional)
        key = self.request.key
        key = replace(key, call=replace(key.call, tensors=arguments.tensor_keys()))
        return dataclasses.replace(
            self,
            request=replace(self.request, key=key),
            signature=(canonical(key), self.device),
            layout=arguments.layout(arguments.tensors),
            arguments=arguments,
        )


class _Previous(NamedTuple):
    """The description of a module's last call, which serves again if the next is just like it."""

    form: object
    """All but the tensors that the description depends on."""
    same_layouts: Callable[..., bool]
    places: dict[str, int]
    """Where each named tensor is among those that `_form_of` finds."""
    numbers: dict[str, float]
    described: tuple[Request, Signature, str]


class CallDescriber:
    """Describes the calls of one module, and fingerprints it again only when it has changed."""

    def __init__(
        self, module: torch.nn.Module, conventions: Conventions, mode: Mode = "default"
    ) -> None:
        # The description holds the module's insides, which must go when the module does.
        self.module = weakref.ref(module, lambda _: self._forget())
        self._recipe = recipe_for(mode)
        self._conventions = conventions
        self._lineage: bytes | None = None
        self._previous: _Previous | None = None
        self.walks = 0
        """How often the module was described afresh."""
        self._forget()

    def describe(
        self, model: ModelKey, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call:
        """Describes a call, or raises `Unsupported` if it must run eagerly."""
        module = self.module()
        assert module is not None
        if module.training:
            raise Unsupported("the module is in training mode. Call .eval() on it")
        if mode := internals.active_mode():
            raise Watched(f"{mode} is active, and would not see inside a graph")
        if internals.has_global_hooks():
            raise Unsupported("a global forward hook is registered, which a graph would not call")
        fingerprint, weights = self._current(module, forward)
        positional = fingerprint.parameters.names(len(args))
        if repeated := kwargs.keys() & positional:
            raise Unsupported(f"the argument {repeated.pop()} is given twice")
        named = {**dict(zip(positional, args, strict=True)), **kwargs}
        arguments, described = self._describe(model, fingerprint, weights, named, positional)
        tensors = arguments.tensors.values()
        if torch.is_grad_enabled() and (
            fingerprint.needs_gradients or any(tensor.requires_grad for tensor in tensors)
        ):
            raise Unsupported("the call needs gradients. Make it under torch.no_grad()")
        if internals.has_tangents(itertools.chain(tensors, weights)):
            raise Unsupported("the call needs forward-mode derivatives")
        self._lineage = self._lineage or described[1][0]
        call = Call(*described, fingerprint, arguments, weights, module, self._lineage)
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Unsupported('a CUDA graph is being captured. Use mode="reduce-overhead" instead')
        return call

    def _describe(
        self,
        model: ModelKey,
        fingerprint: Fingerprint,
        weights: list[torch.Tensor],
        named: dict[str, Any],
        positional: list[str],
    ) -> tuple[Arguments, tuple[Request, Signature, str]]:
        """Most calls are like the one before, and are spared the walk over their arguments."""
        found: list[torch.Tensor] = []
        # A user's code may read a tensor's attributes, or the grad mode, which no form holds.
        shape = None if fingerprint.mentioned else _form_of((*named.items(),), found)
        if not {*map(id, found)}.isdisjoint(map(id, weights)):
            shape = None
        if shape and (previous := self._previous):
            form = fingerprint, model, shape, self._environment(previous.described[1][1])
            if form == previous.form and previous.same_layouts(*found):
                tensors = {name: found[place] for name, place in previous.places.items()}
                known = tensors, previous.numbers
                return Arguments(fingerprint, named, positional, known), previous.described
        try:
            arguments = Arguments(fingerprint, named, positional)
        except Unsupported as error:
            raise Opaque(str(error)) from None
        tensors = arguments.tensors
        device = _main_device(fingerprint.devices | {t.device for t in tensors.values()})
        if fingerprint.devices and device not in fingerprint.devices:
            raise Unsupported(f"the inputs are on {device}, and the weights are not")
        machine, active = environment = self._environment(device)
        values = arguments.walker.facts | arguments.walker.libraries
        call = CallKey(arguments.tensor_keys(), values, active, conditions=[])
        recipe = self._recipe.with_onednn() if device.type == "cpu" else self._recipe
        key = Key(model, fingerprint.key, call, machine, recipe)
        numbers = fingerprint.numbers | arguments.numbers
        ints = {name: place.read() for name, place in arguments.walker.ints.items()}
        request = Request(key, numbers, fingerprint.readings, ints, arguments.walker.patterns)
        described = request, (canonical(key), device), arguments.layout(tensors)
        if shape:
            ids = [*map(id, found)]
            places = {name: ids.index(id(tensor)) for name, tensor in tensors.items()}
            form, check = (fingerprint, model, shape, environment), internals.layout_check(found)
            self._previous = _Previous(form, check, places, arguments.numbers, described)
        return arguments, described

    def _environment(self, device: torch.device) -> tuple[MachineKey, dict[str, str]]:
        return machine_key(device), switches.read(device.type) | self._conventions.switches()

    def _forget(self) -> None:
        self._latest: tuple[Forward | None, Fingerprint | Undescribable | None] = None, None
        self._previous = None

    def _current(
        self, module: torch.nn.Module, forward: Forward
    ) -> tuple[Fingerprint, list[torch.Tensor]]:
        """The fingerprint and the weights. A refusal, too, is reused until the module changes."""
        described, latest = self._latest
        patch = patch_of(forward, module)
        if latest and described == patch:
            if isinstance(latest, Undescribable):
                if all(snapshot.holds() for snapshot in latest.snapshots):
                    raise Opaque(str(latest))
            elif (weights := latest.live_weights()) is not None:
                return latest, weights
        self.walks += 1
        self._previous = None  # It would keep the old fingerprint, and what that holds.
        try:
            fingerprint = Fingerprint(module, forward, self._conventions)
        except Undescribable as error:
            self._latest = patch, copy.copy(error)  # A traceback would hold the arguments.
            raise Opaque(str(error)) from None
        self._latest = patch, fingerprint
        return fingerprint, fingerprint.weights()


def sizes_in(layout: str) -> str:
    """A call's layout, less the strides. The ints that its graph takes count as sizes."""
    return layout.partition(_BEFORE_STRIDES)[0] + layout.partition(BEFORE_INTS)[2]


def _form_of(value: Any, tensors: list[torch.Tensor]) -> object:
    """A value that is equal for arguments that differ only in their tensors, which it collects.

    It is `None` unless they consist of just tuples, plain tensors and constants other than floats.
    """
    cls = type(value)
    if cls is tuple:
        items = [_form_of(item, tensors) for item in value]
        return None if None in items else items
    if cls is torch.Tensor:
        tensors.append(value)  # Code can tell whether two arguments are one tensor.
        return cls, [*map(id, tensors)].index(id(value))
    return (cls, value) if cls in _CONSTANTS else None


def _main_device(devices: set[torch.device]) -> torch.device:
    accelerators = devices - {_CPU}
    if len(accelerators) > 1:
        names = ", ".join(sorted(map(str, accelerators)))
        raise Opaque(f"the weights and inputs are on several devices: {names}")
    return accelerators.pop() if accelerators else _CPU
