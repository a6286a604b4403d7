"""Eager runs that show whether a timestep's dtype or device changes what a model does."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from warmpipe.errors import WarmpipeError
from warmpipe.graph.call import Call
from warmpipe.graph.eager.shadow import Shadow, run_eagerly
from warmpipe.graph.errors import OutOfMemory
from warmpipe.graph.results import outputs
from warmpipe.graph.torch_compat import internals

_KEEP_VALUES = frozenset(
    {"__getitem__", "broadcast_to", "clone", "contiguous", "expand", "flatten", "repeat"}
    | {"repeat_interleave", "reshape", "squeeze", "to", "unsqueeze", "view"}
)
_CASTS = frozenset({"to", "float", "half", "bfloat16", "type", "type_as"})
_READ_SIZES = frozenset({"__get__", "__len__", "dim", "numel", "size"})
_PRODUCTS = frozenset({"mul", "__mul__"})
_HARMLESS = _KEEP_VALUES | _CASTS | _READ_SIZES | _PRODUCTS


def shareable(call: Call) -> str | None:
    """The name of a timestep argument whose two usual dtypes might share a graph."""
    for name in call.fingerprint.conventions.timestep_arguments:
        tensor = call.arguments.tensors.get(name)
        if tensor is not None and tensor.dtype in (torch.int64, torch.float32):
            return name
    return None


def converts_exactly(call: Call, name: str, trial: "Recorder | None" = None) -> bool:
    """Whether the model treats an int64 timestep as the float32 of the same value.

    It must do nothing with the integers but rearrange and cast them, take the same steps for
    both dtypes, and give the same bits. The record of the call's `trial` may spare a run.
    """
    given = call.arguments.tensors[name]
    integers, floats = given.long(), given.long().float()
    is_whole = torch.equal(floats, given.float())
    if not is_whole and call.device.type != "cpu":
        return False  # Another value could become a bad index, which ends a CUDA context.
    if trial and trial.call is call and is_whole:
        if not trial.only_converted:
            return False
        other = _converted(call, name, integers if given.is_floating_point() else floats)
        if _are_same(trial, other):  # They are not, if the trial made something on first use.
            return other.only_converted
    first = _converted(call, name, integers)
    return first.only_converted and _are_same(first, _converted(call, name, floats))


def uploadable(call: Call) -> str | None:
    """The name of a timestep on the CPU that a GPU model treats as it would one on the GPU."""
    for name in call.fingerprint.conventions.timestep_arguments:
        tensor = call.arguments.tensors.get(name)
        if tensor is not None and tensor.device != call.device:
            runs = (_recorded(call, name, each) for each in (tensor, tensor.to(call.device)))
            return name if _are_same(*runs) else None
    return None


def _converted(call: Call, name: str, timestep: torch.Tensor) -> "Recorder":
    """A run that stops before an integer timestep is put to any use, such as that of an index."""
    return _recorded(call, name, timestep, stops=True)


def _recorded(call: Call, name: str, timestep: torch.Tensor, *, stops: bool = False) -> "Recorder":
    recorder = Recorder(call.with_arguments({name: timestep}), name, stops=stops)
    shadow = Shadow(recorder.call)
    try:
        with torch.no_grad():
            run_eagerly(lambda: recorder.record(shadow.run))
    except OutOfMemory:
        raise  # The graph's key must not get narrower for that.
    except (WarmpipeError, _Used):
        pass  # The model may take only one of the two.
    return recorder


class _Used(BaseException):
    """Ends a run. No `except Exception` in the model may catch this."""


def _are_same(first: "Recorder", second: "Recorder") -> bool:
    """Whether both runs led through the same steps to the same bits."""
    expected, actual = first.results, second.results
    return (
        expected is not None
        and actual is not None
        and first.steps == second.steps
        and [(t.dtype, t.device) for t in expected] == [(t.dtype, t.device) for t in actual]
        and all(map(torch.equal, expected, actual))
    )


class Recorder(TorchFunctionMode):
    """Lists the operations of a run, and follows an integer timestep until it is cast."""

    def __init__(self, call: Call, name: str, *, stops: bool = False) -> None:
        super().__init__()
        self._stops = stops
        self.call = call
        self.steps: list[str] = []
        self.results: list[torch.Tensor] | None = None
        self.only_converted = True
        timestep = call.arguments.tensors[name]
        self._integers = {} if timestep.is_floating_point() else {id(timestep): timestep}

    def record(self, run: Callable[[], object]) -> object:
        with self:
            output = run()
        self.results = outputs.flatten(output)[1]
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        operands = internals.leaves((args, kwargs))
        has_integers = any(id(operand) in self._integers for operand in operands)
        if has_integers and not (name in _HARMLESS and args and id(args[0]) in self._integers):
            self.only_converted = False
        if self._stops and not self.only_converted:
            raise _Used
        result = func(*args, **(kwargs or {}))
        self.steps.append(f"{name}{[n for n in operands if type(n) in (int, float, bool)]}")
        if has_integers and self.only_converted:
            self._follow(name, args, result)
        return result

    def _follow(self, name: str, args: Any, result: Any) -> None:
        if not isinstance(result, torch.Tensor):
            self.only_converted &= name in _READ_SIZES
        elif result.is_floating_point():
            self.only_converted &= name in _CASTS and result.dtype != torch.float64
        else:
            # Some models broadcast by multiplying with ones.
            by_ones = (
                name in _PRODUCTS
                and id(args[1]) not in self._integers
                and bool((torch.as_tensor(args[1]) == 1).all())
            )
            self.only_converted &= result.dtype == torch.int64 and (name in _KEEP_VALUES or by_ones)
            self._integers[id(result)] = result
