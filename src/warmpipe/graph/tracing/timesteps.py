"""Eager runs that show whether a timestep's dtype or device changes what a model does."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from warmpipe.graph import internals, outputs
from warmpipe.graph.call import Call
from warmpipe.graph.passthrough import bypassed
from warmpipe.graph.tracing.shadow import Shadow

_KEEP_VALUES = frozenset(
    {"__getitem__", "broadcast_to", "clone", "contiguous", "expand", "flatten", "repeat"}
    | {"repeat_interleave", "reshape", "squeeze", "to", "unsqueeze", "view"}
)
_CASTS = frozenset({"to", "float", "half", "bfloat16", "type", "type_as"})


def shareable(call: Call) -> str | None:
    """The name of a timestep argument whose two usual dtypes might share a graph."""
    for name in call.fingerprint.conventions.timestep_arguments:
        tensor = call.arguments.tensors.get(name)
        if tensor is not None and tensor.dtype in (torch.int64, torch.float32):
            return name
    return None


def converts_exactly(call: Call, name: str) -> bool:
    """Whether the model treats an int64 timestep as the float32 of the same value.

    It must do nothing with the integers but rearrange and cast them, take the same steps for
    both dtypes, and give the same bits.
    """
    whole = call.arguments.tensors[name].long()
    recorder = _same_run(call, name, whole, whole.float())
    return recorder is not None and recorder.only_converted


def uploadable(call: Call) -> str | None:
    """The name of a timestep on the CPU that a GPU model treats as it would one on the GPU."""
    for name in call.fingerprint.conventions.timestep_arguments:
        tensor = call.arguments.tensors.get(name)
        if tensor is not None and tensor.device != call.device:
            return name if _same_run(call, name, tensor, tensor.to(call.device)) else None
    return None


def _same_run(call: Call, name: str, *timesteps: torch.Tensor) -> "_Recorder | None":
    """The first run's record, if both timesteps lead through the same steps to the same bits."""
    runs = []
    for timestep in timesteps:
        shadow = Shadow(call.with_arguments({name: timestep}))
        try:
            with bypassed(), torch.no_grad(), _Recorder(timestep) as recorder:
                runs.append((recorder, outputs.flatten(shadow.run())[1]))
        except Exception:  # The model takes only one of the two.
            return None
    (first, expected), (second, actual) = runs
    is_same = (
        first.steps == second.steps
        and [(t.dtype, t.device) for t in expected] == [(t.dtype, t.device) for t in actual]
        and all(map(torch.equal, expected, actual))
    )
    return first if is_same else None


class _Recorder(TorchFunctionMode):
    """Lists the operations of a run, and follows an integer tensor until it is cast."""

    def __init__(self, timestep: torch.Tensor) -> None:
        super().__init__()
        self.steps: list[str] = []
        self.only_converted = True
        self._integers = {} if timestep.is_floating_point() else {id(timestep): timestep}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        operands = internals.leaves((args, kwargs))
        self.steps.append(f"{name}{[n for n in operands if type(n) in (int, float, bool)]}")
        if any(id(operand) in self._integers for operand in operands):
            self._follow(name, args, result)
        return result

    def _follow(self, name: str, args: Any, result: Any) -> None:
        if not isinstance(result, torch.Tensor):
            self.only_converted &= name in ("__get__", "__len__", "dim", "numel", "size")
        elif id(args[0]) not in self._integers:
            self.only_converted = False
        elif result.is_floating_point():
            self.only_converted &= name in _CASTS and result.dtype != torch.float64
        else:
            # Some models broadcast by multiplying with ones.
            by_ones = (
                name in ("mul", "__mul__")
                and id(args[1]) not in self._integers
                and bool((torch.as_tensor(args[1]) == 1).all())
            )
            self.only_converted &= result.dtype == torch.int64 and (name in _KEEP_VALUES or by_ones)
            self._integers[id(result)] = result
