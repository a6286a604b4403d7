"""One call of a module: what it asks of the cache, and the tensors that a graph takes."""

import copy
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from msgspec.structs import replace

from warmpipe.graph.device import switches
from warmpipe.graph.device.machine import machine_key
from warmpipe.graph.device.switches import dtype_name
from warmpipe.graph.errors import Opaque, Unsupported
from warmpipe.graph.fingerprint.fingerprint import Fingerprint, Undescribable
from warmpipe.graph.fingerprint.modules import Conventions
from warmpipe.graph.fingerprint.passthrough import Forward, patch_of
from warmpipe.graph.fingerprint.values import Place
from warmpipe.graph.torch_compat import internals
from warmpipe.keys.key import CallKey, Key, ModelKey, Request, TensorKey
from warmpipe.keys.recipe import Mode, recipe_for
from warmpipe.keys.records import canonical

Signature = tuple[bytes, torch.device]

_CPU = torch.device("cpu")
_EXACT_IN_FLOAT64 = 2**53
_BEFORE_STRIDES = "strides"
_MODES = ("is_grad_enabled", "is_inference_mode_enabled")


class Arguments:
    """A call's arguments by name, with the tensors and run-time numbers in them."""

    def __init__(
        self, fingerprint: Fingerprint, named: dict[str, Any], positional: list[str]
    ) -> None:
        self.named = named
        self.positional = positional
        walker = self.walker = fingerprint.conventions.walker()
        walker.floats_are_inputs = True
        timesteps = fingerprint.conventions.timestep_arguments
        for name, value in sorted(named.items()):
            if name in timesteps and type(value) is int and abs(value) < _EXACT_IN_FLOAT64:
                walker.add_number(name, Place(named, name))
            elif not fingerprint.parameters.is_default(name, value):
                walker.walk(value, name, Place(named, name))
            if isinstance(value, dict) and name in positional:
                # A decorator may look into a dict only when it is passed by keyword.
                walker.facts[name] += " by position"
        walker.mentioned |= fingerprint.mentioned
        walker.walk_remainder()
        for name in walker.packed:
            raise Unsupported(f"the argument {name} is quantized or a tensor subclass")
        self.tensors: dict[str, torch.Tensor] = {
            name: walker.tensors[name].read() for name in sorted(walker.tensors)
        }
        self.numbers: dict[str, float] = {
            name: place.read() for name, place in walker.numbers.items()
        }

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


@dataclasses.dataclass(frozen=True)
class Call:
    """One call: the request that it makes of the cache, and the tensors that a graph takes."""

    request: Request
    fingerprint: Fingerprint
    arguments: Arguments
    weights: list[torch.Tensor]
    device: torch.device
    module: torch.nn.Module
    """The fingerprint does not keep it alive."""
    lineage: object = None
    """The same for all calls of a module, and of those that began as its equals."""

    @functools.cached_property
    def signature(self) -> Signature:
        """What calls share that differ only in the values of their tensors and numbers."""
        return canonical(self.request.key), self.device

    @functools.cached_property
    def steady_numbers(self) -> tuple[float, ...]:
        """The run-time numbers, less the timestep, which changes at every step."""
        timesteps = self.fingerprint.conventions.timestep_arguments
        return tuple(value for name, value in self.request.numbers.items() if name not in timesteps)

    @property
    def identity(self) -> tuple[Signature, tuple[float, ...]]:
        """What the steps of one schedule share: the signature and the steady numbers."""
        return self.signature, self.steady_numbers

    @functools.cached_property
    def layout(self) -> str:
        """What eager code may depend on that no key holds: above all, sizes and strides."""
        return self.layout_with(self.arguments.tensors)

    @functools.cached_property
    def known_results(self) -> dict[bytes, list[torch.Tensor]]:
        """By package, what a graph gave for this very call when its build checked it."""
        return {}

    def layout_with(self, tensors: Mapping[str, torch.Tensor]) -> str:
        sizes = [str(list(tensor.shape)) for tensor in tensors.values()]
        strides = [str(list(tensor.stride())) for tensor in tensors.values()]
        mentioned = self.arguments.walker.mentioned
        modes = [mode for mode in _MODES if mode in mentioned and getattr(torch, mode)()]
        return " ".join([*sizes, *modes, _BEFORE_STRIDES, *strides])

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
        request = replace(self.request, key=key)
        return dataclasses.replace(self, request=request, arguments=arguments)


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
            raise Unsupported(f"{mode} is active, and would not see inside a graph")
        if internals.has_global_hooks():
            raise Unsupported("a global forward hook is registered, which a graph would not call")
        fingerprint, weights = self._current(module, forward)
        positional = fingerprint.parameters.names(len(args))
        if repeated := kwargs.keys() & positional:
            raise Unsupported(f"the argument {repeated.pop()} is given twice")
        named = {**dict(zip(positional, args, strict=True)), **kwargs}
        try:
            arguments = Arguments(fingerprint, named, positional)
        except Unsupported as error:
            raise Opaque(str(error)) from None
        tensors = arguments.tensors
        if torch.is_grad_enabled() and (
            fingerprint.needs_gradients or any(t.requires_grad for t in tensors.values())
        ):
            raise Unsupported("the call needs gradients. Make it under torch.no_grad()")
        if internals.has_tangents(itertools.chain(tensors.values(), weights)):
            raise Unsupported("the call needs forward-mode derivatives")
        device = _main_device(fingerprint.devices | {t.device for t in tensors.values()})
        if fingerprint.devices and device not in fingerprint.devices:
            raise Unsupported(f"the inputs are on {device}, and the weights are not")
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Unsupported('a CUDA graph is being captured. Use mode="reduce-overhead" instead')
        call = CallKey(
            tensors=arguments.tensor_keys(),
            values=arguments.walker.facts | arguments.walker.libraries,
            switches=switches.read(device.type) | self._conventions.switches(),
            conditions=[],
        )
        key = Key(model, fingerprint.key, call, machine_key(device), self._recipe)
        request = Request(key, fingerprint.numbers | arguments.numbers, fingerprint.readings)
        self._lineage = self._lineage or canonical(key)
        return Call(request, fingerprint, arguments, weights, device, module, self._lineage)

    def _forget(self) -> None:
        self._latest: tuple[Forward | None, Fingerprint | Undescribable | None] = None, None

    def _current(
        self, module: torch.nn.Module, forward: Forward
    ) -> tuple[Fingerprint, list[torch.Tensor]]:
        """The module's fingerprint and weights. A refusal, too, stands until something changes."""
        described, latest = self._latest
        patch = patch_of(forward, module)
        if latest and described == patch:
            if isinstance(latest, Undescribable):
                if all(snapshot.holds() for snapshot in latest.snapshots):
                    raise Opaque(str(latest))
            elif (weights := latest.live_weights()) is not None:
                return latest, weights
        self.walks += 1
        try:
            fingerprint = Fingerprint(module, forward, self._conventions)
        except Undescribable as error:
            self._latest = patch, copy.copy(error)  # A traceback would hold the arguments.
            raise Opaque(str(error)) from None
        self._latest = patch, fingerprint
        return fingerprint, fingerprint.weights()


def sizes_in(layout: str) -> str:
    """A call's layout, less the strides."""
    return layout.partition(_BEFORE_STRIDES)[0]


def _main_device(devices: set[torch.device]) -> torch.device:
    accelerators = devices - {_CPU}
    if len(accelerators) > 1:
        names = ", ".join(sorted(map(str, accelerators)))
        raise Opaque(f"the weights and inputs are on several devices: {names}")
    return accelerators.pop() if accelerators else _CPU
