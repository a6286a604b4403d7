"""Eager runs that show whether a timestep's dtype or device changes what a model does."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from warmpipe.errors import WarmpipeError
from warmpipe.graph.call import Call
from warmpipe.graph.eager.shadow import Shadow, StopRun, run_eagerly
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


def convertible_argument(call: Call) -> str | None:
    """Returns the name of an int64 or float32 timestep, since one graph might serve both dtypes."""
    for name in call.fingerprint.conventions.timestep_arguments:
        tensor = call.arguments.tensors.get(name)
        if tensor is not None and tensor.dtype in (torch.int64, torch.float32):
            return name
    return None


def converts_exactly(call: Call, name: str, trial: "RunLog | None" = None) -> bool:
    """Whether the model treats an int64 timestep like the float32 of the same value.

    The model may only reshape and cast the integers, and both dtypes must run the same operations
    and give the same bits. `trial`, the log of the call's trial run, can save one of the two runs.
    """
    given = call.arguments.tensors[name]
    integers, floats = given.long(), given.long().float()
    is_whole = torch.equal(floats, given.float())
    if not is_whole and call.device.type != "cpu":
        return False  # A rounded value could be a bad index, which breaks the CUDA context.
    if trial and trial.call is call and is_whole:
        if not trial.only_converted:
            return False
        other = _recorded(call, name, integers if given.is_floating_point() else floats)
        if _are_same(trial, other):  # They differ if the trial created something on first use.
            return other.only_converted
    first = _recorded(call, name, integers)
    return first.only_converted and _are_same(first, _recorded(call, name, floats))


def uploadable_argument(call: Call) -> str | None:
    """Returns the name of a CPU timestep that can be moved to the GPU with the same results."""
    for name in call.fingerprint.conventions.timestep_arguments:
        tensor = call.arguments.tensors.get(name)
        if tensor is not None and tensor.device != call.device:
            both = tensor, tensor.to(call.device)
            runs = (_recorded(call, name, each, stops=False) for each in both)
            return name if _are_same(*runs) else None
    return None


def _recorded(call: Call, name: str, timestep: torch.Tensor, *, stops: bool = True) -> "RunLog":
    """Runs the call with this timestep. With `stops`, it ends before an integer one is used."""
    log = RunLog(call.with_arguments({name: timestep}), name, stops=stops)
    shadow = Shadow(log.call)
    try:
        with torch.no_grad():
            run_eagerly(lambda: log.record(shadow.run))
    except OutOfMemory:
        raise  # A lack of memory must not narrow the graph's key.
    except (WarmpipeError, StopRun):
        pass  # The model may accept only one dtype or device. Then the log has no results.
    return log


def _are_same(first: "RunLog", second: "RunLog") -> bool:
    """Whether both runs made the same operations and gave the same bits."""
    expected, actual = first.results, second.results
    return (
        expected is not None
        and actual is not None
        and first.steps == second.steps
        and [(t.dtype, t.device) for t in expected] == [(t.dtype, t.device) for t in actual]
        and all(map(torch.equal, expected, actual))
    )


class RunLog(TorchFunctionMode):
    """Logs the operations of a run, and whether an integer timestep was only reshaped and cast."""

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
            raise StopRun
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
