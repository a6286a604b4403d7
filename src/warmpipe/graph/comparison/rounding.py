"""Other ways to compute an operator: with more rounding error than torch's own, or with less."""

import contextlib
import functools
import math
import re
from typing import Any

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.comparison import pieces
from warmpipe.graph.device import gpu_memory
from warmpipe.graph.torch_compat import internals

# Fast `exp` and `tanh` are off by a few ulps in float32. In 16 bits, the final rounding hides that.
_STEPS_OF_WIDE, _STEPS_OF_NARROW = 3, 0.6
# A different memory layout gets a different kernel, which adds its products in another order.
_PRODUCT_STEP = 2**-20
_PRODUCTS = re.compile("mm|conv|linear|attention")
# At a lower float32 precision, a product may ignore this many bits of each operand.
_IGNORED_BITS = {"tf32": 13, "bf16": 16}
# A sum's error grows with the square root of its length, until Inductor starts a partial sum.
_SUMS, _MOST_TERMS_IN_A_ROW = re.compile("sum|mean|var|norm"), 4096
# If a layer quantizes its input, the smallest difference can round an element to the next step.
_QUANTIZED_STEP = 2**-8
# A CPU's cache holds a small piece. On a GPU, each piece costs several launches.
_ELEMENTS_AT_ONCE = {"cpu": pieces.MOST_ELEMENTS, "cuda": 1 << 22}
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}


def widened(func: Any, args: Any, kwargs: Any) -> Any:
    """Computes a product or a sum in a wider dtype, and rounds only its result."""
    result = func(*args, **kwargs)
    if not (_is_arithmetic(func) and (_PRODUCTS.search(func.name()) or _SUMS.search(func.name()))):
        return result
    try:
        args, kwargs = internals.map_leaves(_wider, (args, kwargs))
        exact = func(*args, **kwargs)
    except RuntimeError as error:
        if gpu_memory.is_lacking(error):
            raise
        return result  # The kernel does not exist for that dtype.
    for tensor, values in zip(internals.leaves(result), internals.leaves(exact), strict=True):
        if torch.is_tensor(tensor) and tensor.is_floating_point():
            with contextlib.suppress(RuntimeError):  # A kernel's workspace may have another size.
                tensor.copy_(values)
    return result


class RoundingNoise:
    """Computes an operator, and changes its result at random by about one rounding error.

    The change that this causes in the model's output is taken as eager code's own noise.
    """

    def __init__(self, call: Call, seed: int) -> None:
        self.operations = 0
        self._switches = call.request.key.call.switches
        self._quantized_step = _QUANTIZED_STEP if call.fingerprint.activation_dtypes else 0
        self._at_once = _ELEMENTS_AT_ONCE[call.device.type]
        generator = torch.Generator("cpu").manual_seed(seed)
        table = torch.empty(self._at_once + pieces.MOST_ELEMENTS, dtype=torch.float32, device="cpu")
        table.uniform_(-1, 1, generator=generator)
        self._table_on = functools.cache(table.to)

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not internals.is_aten(func) or "empty" in func.name():
            return func(*args, **kwargs)
        inputs = [leaf for leaf in internals.leaves((args, kwargs)) if torch.is_tensor(leaf)]
        is_product = _PRODUCTS.search(func.name())
        switch = "conv precision" if "conv" in func.name() else "matmul precision"
        bits = _IGNORED_BITS.get(self._switches.get(switch, ""))
        if bits and is_product and _is_arithmetic(func):
            args = internals.map_leaves(functools.partial(_without_bits, bits), args)
        result = func(*args, **kwargs)
        made = [t for t in internals.leaves(result) if type(t) is torch.Tensor and t.numel()]
        least = 0.0 if torch.Tag.pointwise in func.tags else self._quantized_step
        if is_product:
            terms = _terms_of_product(func, inputs)  # oneDNN may add them all in a row.
            least = max(least, _PRODUCT_STEP, _step_of_sum(terms))
        elif made and _SUMS.search(func.name()):
            terms = min(inputs[0].numel() / min(t.numel() for t in made), _MOST_TERMS_IN_A_ROW)
            least = max(least, _step_of_sum(terms))
        given = {t.untyped_storage() for t in inputs if t.layout == torch.strided}
        for tensor in made:
            if tensor.layout == torch.strided and tensor.untyped_storage() not in given:
                self._perturb(torch.view_as_real(tensor) if tensor.is_complex() else tensor, least)
        return result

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
        for (piece,) in pieces.of(in_order, most=self._at_once):
            # Leave infinities and whole numbers alone: they are exact, and may be positions.
            inexact = piece.frac().nan_to_num_(0).abs_().sign_().mul_(piece).nan_to_num_(0)
            piece.addcmul_(inexact, table[start:][: piece.numel()].view(piece.shape), value=step)


def _is_arithmetic(func: Any) -> bool:
    """Whether it is one of torch's operators, and returns new tensors."""
    if not internals.is_aten(func):
        return False
    return not (internals.returns_views(func) or internals.is_mutating(func))


def _wider(value: Any) -> Any:
    return value.to(_WIDER.get(value.dtype, value.dtype)) if torch.is_tensor(value) else value


def _without_bits(bits: int, value: Any) -> Any:
    if not (torch.is_tensor(value) and value.dtype == torch.float32 and value.dim() > 1):
        return value
    return (value.view(torch.int32) & -(1 << bits)).view(torch.float32)


def _step_of_sum(terms: float) -> float:
    return torch.finfo(torch.float32).eps * math.sqrt(terms) / 4


def _terms_of_product(func: Any, inputs: list[torch.Tensor]) -> float:
    """How many products are added up for each element of the result."""
    matrices = [tensor for tensor in inputs if tensor.dim() >= 2]
    if len(matrices) < 2:
        return 0
    return math.prod(matrices[1].shape[1:]) if "conv" in func.name() else matrices[0].shape[-1]
