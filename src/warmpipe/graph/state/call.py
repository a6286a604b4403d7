"""One call of a module: what it asks of the cache, and the tensors that a graph takes."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from warmpipe.graph import internals, switches
from warmpipe.graph.failures import Unsupported
from warmpipe.graph.interception import Forward
from warmpipe.graph.machine import machine_key
from warmpipe.graph.state.ecosystem import TIMESTEP_ARGUMENTS
from warmpipe.graph.state.fingerprint import Fingerprint
from warmpipe.graph.state.modules import ModuleWalker
from warmpipe.graph.state.values import Slot
from warmpipe.graph.switches import dtype_name
from warmpipe.key import CallKey, Key, ModelKey, Request, TensorKey
from warmpipe.recipe import Mode, recipe_for
from warmpipe.records import canonical

_CPU = torch.device("cpu")
_EXACT_IN_FLOAT64 = 2**53


class Arguments:
    """A call's arguments by name, with the tensors and run-time numbers in them."""

    def __init__(
        self, fingerprint: Fingerprint, named: dict[str, Any], positional: list[str]
    ) -> None:
        self.named = named
        self.positional = positional
        walker = self.walker = ModuleWalker()
        walker.floats_are_inputs = True
        for name, value in sorted(named.items()):
            if name in TIMESTEP_ARGUMENTS and type(value) is int and abs(value) < _EXACT_IN_FLOAT64:
                walker.add_number(name, Slot(named, name))
            elif not fingerprint.parameters.is_default(name, value):
                walker.walk(value, name, Slot(named, name))
            if isinstance(value, dict) and name in positional:
                # diffusers takes the LoRA scale from a dict only when it is passed by keyword.
                walker.facts[name] += " by position"
        walker.mentioned |= fingerprint.mentioned
        walker.walk_remainder()
        self.tensors: dict[str, torch.Tensor] = {
            name: walker.tensors[name].read() for name in sorted(walker.tensors)
        }
        self.numbers: dict[str, float] = {
            name: slot.read() for name, slot in walker.numbers.items()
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


@dataclass(frozen=True)
class Call:
    request: Request
    fingerprint: Fingerprint
    arguments: Arguments
    weights: list[torch.Tensor]
    device: torch.device

    @functools.cached_property
    def signature(self) -> tuple[bytes, torch.device]:
        """Equal for calls that differ only in the values of their tensors and numbers."""
        return canonical(self.request.key), self.device

    @property
    def identity(self) -> tuple[object, ...]:
        """The signature and the numbers, less the timestep, which changes at every step."""
        numbers = self.request.numbers.items()
        return self.signature, *(value for name, value in numbers if name not in TIMESTEP_ARGUMENTS)

    def with_arguments(self, named: dict[str, Any]) -> "Call":
        """The same call with other tensors in the place of its own."""
        arguments = Arguments(self.fingerprint, named, self.arguments.positional)
        key = self.request.key
        key = replace(key, call=replace(key.call, tensors=arguments.tensor_keys()))
        request = Request(key, self.request.numbers)
        return Call(request, self.fingerprint, arguments, self.weights, self.device)


def state_variable(path: str) -> str:
    """The name, in conditions, of a number that the module holds."""
    return f"self.{path}"


class Observer:
    """Describes the calls of one module, and fingerprints it again only when it has changed."""

    def __init__(self, module: torch.nn.Module, mode: Mode = "default") -> None:
        self._module = module
        self._recipe = recipe_for(mode)
        self._latest: tuple[Fingerprint, dict[str, float]] | None = None

    def observe(
        self, model: ModelKey, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call:
        """Raises `Unsupported` for a call that must run eagerly."""
        if self._module.training:
            raise Unsupported("the module is in training mode. Call .eval() on it")
        if mode := internals.active_mode():
            raise Unsupported(f"{mode} is active, and would not see inside a graph")
        if internals.has_global_hooks():
            raise Unsupported("a global forward hook is registered, which a graph would not call")
        fingerprint, weights, state_numbers = self._current(forward)
        positional = fingerprint.parameters.names(len(args))
        if repeated := kwargs.keys() & positional:
            raise Unsupported(f"the argument {repeated.pop()} is given twice")
        named = {**dict(zip(positional, args, strict=True)), **kwargs}
        arguments = Arguments(fingerprint, named, positional)
        tensors = arguments.tensors
        if torch.is_grad_enabled() and (
            fingerprint.needs_gradients or any(t.requires_grad for t in tensors.values())
        ):
            raise Unsupported("the call needs gradients. Make it under torch.no_grad()")
        device = _main_device(fingerprint.devices | {t.device for t in tensors.values()})
        if fingerprint.devices and device not in fingerprint.devices:
            raise Unsupported(f"the inputs are on {device}, and the weights are not")
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Unsupported('a CUDA graph is being captured. Use mode="reduce-overhead" instead')
        call = CallKey(
            tensors=arguments.tensor_keys(),
            values=arguments.walker.facts | arguments.walker.libraries,
            switches=switches.read(device.type),
            conditions=[],
        )
        key = Key(model, fingerprint.key, call, machine_key(device), self._recipe)
        request = Request(key, state_numbers | arguments.numbers)
        return Call(request, fingerprint, arguments, weights, device)

    def _current(
        self, forward: Forward
    ) -> tuple[Fingerprint, list[torch.Tensor], dict[str, float]]:
        if self._latest:
            fingerprint, numbers = self._latest
            if (
                fingerprint.forward == forward
                and (weights := fingerprint.live_weights()) is not None
            ):
                return fingerprint, weights, numbers
        self._latest = None
        fingerprint = Fingerprint(self._module, forward)
        numbers = {state_variable(path): value for path, value in fingerprint.numbers.items()}
        self._latest = fingerprint, numbers
        return fingerprint, fingerprint.weights(), numbers


def _main_device(devices: set[torch.device]) -> torch.device:
    accelerators = devices - {_CPU}
    if len(accelerators) > 1:
        names = ", ".join(sorted(map(str, accelerators)))
        raise Unsupported(f"the weights and inputs are on several devices: {names}")
    return accelerators.pop() if accelerators else _CPU
