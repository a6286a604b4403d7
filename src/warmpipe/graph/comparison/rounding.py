"""Runs eager code on other weights, and with other rounding errors than torch's own."""

import functools
import math
import re
from collections.abc import Iterable
from typing import Any

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.comparison import pieces
from warmpipe.graph.fingerprint import packed
from warmpipe.graph.torch_compat import internals
from warmpipe.graph.torch_compat.torch_versions import CompileFriendlyMode
from warmpipe.system import signals

# Fast `exp` and `tanh` are off by a few ulps in float32. In 16 bits, the final rounding hides that.
_STEPS_OF_WIDE, _STEPS_OF_NARROW = 3, 0.6
# A different memory layout gets a different kernel, which adds its products in another order.
_PRODUCT_STEP = 2**-20
_PRODUCT_STEPS = {"tf32": 2**-11, "bf16": 2**-8}
_PRODUCTS = re.compile("mm|conv|linear|attention")
# A sum's error grows with the square root of its length, until Inductor starts a partial sum.
_SUMS, _MOST_TERMS_IN_A_ROW = re.compile("sum|mean|var|norm"), 4096
# If a layer quantizes its input, the smallest difference can round an element to the next step.
_QUANTIZED_STEP = 2**-8
_CHECKED_ON_DEVICE = re.compile(
    "index|embedding|gather|scatter|take|put|assert|loss|entropy|unpool"
)


class SwappedWeights(CompileFriendlyMode):
    """Gives each operator the replacements from `pairs` of (original, replacement) weights."""

    def __init__(
        self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], noise: "RoundingNoise | None"
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._replacements = {internals.position(real): other for real, other in pairs}
        self._noise = noise

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signals.deliver()
        if any(map(packed.wraps, types)):
            return NotImplemented  # The wrapper runs first, and its inner operations come here.
        args, kwargs = internals.map_leaves(self._swap, (args, kwargs or {}))
        tensors = [leaf for leaf in internals.leaves((args, kwargs)) if torch.is_tensor(leaf)]
        if _checks_values(func) and any(tensor.is_cuda for tensor in tensors):
            # Try it on the CPU first, where a bad index raises. It would break a CUDA context.
            given, named = internals.map_leaves(_on_host, (args, kwargs))
            func(*given, **named)
        result = func(*args, **kwargs)
        if self._noise:
            self._noise.perturb_results(func, result, tensors)
        return result

    def _swap(self, value: Any) -> Any:
        is_plain = type(value) in packed.PLAIN and value.layout == torch.strided
        return self._replacements.get(internals.position(value), value) if is_plain else value


class RoundingNoise:
    """Changes each operator's result at random by about one rounding error.

    The change that this causes in the model's output is taken as eager code's own noise.
    """

    def __init__(self, call: Call, seed: int) -> None:
        self.operations = 0
        switches = call.request.key.call.switches.values()
        self._product_step = max((_PRODUCT_STEPS.get(each, 0) for each in switches), default=0)
        self._quantized_step = _QUANTIZED_STEP if call.fingerprint.activation_dtypes else 0
        generator = torch.Generator("cpu").manual_seed(seed)
        table = torch.empty(2 * pieces.MOST_ELEMENTS, dtype=torch.float32, device="cpu")
        table.uniform_(-1, 1, generator=generator)
        self._table_on = functools.cache(table.to)

    def perturb_results(self, func: Any, result: Any, inputs: list[torch.Tensor]) -> None:
        if not internals.is_operator(func) or func.namespace != "aten" or "empty" in func.name():
            return
        given = {t.untyped_storage() for t in inputs if t.layout == torch.strided}
        made = [t for t in internals.leaves(result) if type(t) is torch.Tensor and t.numel()]
        least = 0.0 if torch.Tag.pointwise in func.tags else self._quantized_step
        if _PRODUCTS.search(func.name()):
            terms = _terms_of_product(func, inputs)  # oneDNN may add them all in a row.
            least = max(least, self._product_step, _PRODUCT_STEP, _step_of_sum(terms))
        elif made and _SUMS.search(func.name()):
            terms = min(inputs[0].numel() / min(t.numel() for t in made), _MOST_TERMS_IN_A_ROW)
            least = max(least, _step_of_sum(terms))
        for tensor in made:
            if tensor.layout == torch.strided and tensor.untyped_storage() not in given:
                self._perturb(torch.view_as_real(tensor) if tensor.is_complex() else tensor, least)

    def _perturb(self, tensor: torch.Tensor, least: float) -> None:
        is_narrow = tensor.element_size() == 2
        # A 16-bit scalar or vector may be a timestep, which a graph rounds just as eager code does.
        may_be_timestep = is_narrow and tensor.dim() < 2
        if not tensor.is_floating_point() or tensor.element_size() == 1 or may_be_timestep:
            return
        step = torch.finfo(tensor.dtype).eps * (_STEPS_OF_NARROW if is_narrow else _STEPS_OF_WIDE)
        step = max(step, least)
        self.operations += 1
        start = self.operations * 7919 % pieces.MOST_ELEMENTS
        table = self._table_on(tensor.device)
        in_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        for (piece,) in pieces.of(in_order):
            # Leave infinities and whole numbers alone: they are exact, and may be positions.
            inexact = piece.frac().nan_to_num_(0).abs_().sign_().mul_(piece).nan_to_num_(0)
            piece.addcmul_(inexact, table[start:][: piece.numel()].view(piece.shape), value=step)


def _step_of_sum(terms: float) -> float:
    return torch.finfo(torch.float32).eps * math.sqrt(terms) / 4


def _terms_of_product(func: Any, inputs: list[torch.Tensor]) -> float:
    """How many products are added up for each element of the result."""
    matrices = [tensor for tensor in inputs if tensor.dim() >= 2]
    if len(matrices) < 2:
        return 0
    return math.prod(matrices[1].shape[1:]) if "conv" in func.name() else matrices[0].shape[-1]


@functools.cache
def _checks_values(func: Any) -> bool:
    is_aten = internals.is_operator(func) and func.namespace == "aten"
    return is_aten and bool(_CHECKED_ON_DEVICE.search(func.name()))


def _on_host(value: Any) -> Any:
    return value.to("cpu", copy=True) if torch.is_tensor(value) else value
