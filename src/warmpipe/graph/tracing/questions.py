"""Sees what a traced call asks about a tensor, since the trace would freeze the answer."""

import re
import sys
import traceback
from typing import Any

import torch

from warmpipe.graph.errors import ModelFault
from warmpipe.graph.fingerprint.packages import package_of
from warmpipe.graph.torch_compat import internals

# The key or the layout has the answer. Or it lies in the values, which export follows or refuses.
_SAFE = re.compile(
    r"""shape|size|n?dim|ndimension|numel|nelement|__len__|is_same_size
    |dtype|type|element_size|itemsize|nbytes|is_(floating_point|complex|signed|quantized)
    |device|is_(cpu|cuda|meta|mps|xpu|xla|mtia|ipu|maia|vulkan)
    |layout|stride|dim_order|is_(contiguous|sparse.*|nested|mkldnn|conj|neg)
    |item|tolist|equal|allclose|is_nonzero|__(bool|int|float|complex|index|contains|iter)__
    |__(repr|format)__""",
    re.VERBOSE,
)
# These have few answers. The first call with other answers is compared with eager code.
_FLAGS = ("requires_grad", "is_inference", "get_device")
_PASSING_ON = ("torch.overrides", "torch._tensor")


class Questions:
    """Makes the torch calls of one trace. It refuses a question that nothing would check."""

    def __init__(self) -> None:
        self.flags: set[str] = set()

    def ask(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        is_property = name == "__get__"
        if is_property:
            name = getattr(func.__self__, "fget", func.__self__).__name__
        result = func(*args, **kwargs)
        if internals.is_operator(func) or not hasattr(torch.Tensor, name) or _SAFE.fullmatch(name):
            return result
        if name.startswith("as_strided") and (len(args) > 3 or "storage_offset" in kwargs):
            name = "storage_offset"  # It counts from the storage's start, not from the tensor's.
        elif name != "_base" and _is_computed(result, is_property):
            return result
        if _is_asked_by_model():
            if name not in _FLAGS:
                raise ModelFault(f"it reads a tensor's {name}, which a graph would not see change")
            self.flags.add(name)
        return result


def _is_computed(result: object, is_property: bool) -> bool:
    if result is None or result is NotImplemented:
        return not is_property
    return result == () or any(map(torch.is_tensor, internals.leaves(result)))


def _is_asked_by_model() -> bool:
    """torch's own code asks only to choose between ways that give the same result."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        home = frame.f_globals.get("__name__")
        if home not in _PASSING_ON and frame.f_code.co_name != "__torch_function__":
            return package_of(home) not in ("torch", "warmpipe")
    return True
