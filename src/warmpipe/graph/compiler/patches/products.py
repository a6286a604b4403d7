"""Chooses how a CPU graph computes its convolutions and matrix products.

A fast kernel first copies one operand into a layout of its own, and reads the other in place. torch
always has the weights copied, although a deep layer's weights are far larger than its activations.
Here the smaller operand is copied. No copy outlives a call, so none can be stale.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V, ops
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, has_free_symbols

from warmpipe.graph.compiler.patches import onednn
from warmpipe.graph.compiler.patches.onednn import Window
from warmpipe.graph.torch_compat.torch_versions import traced_size

_aten: Any = torch.ops.aten
_mkldnn: Any = torch.ops.mkldnn

# These were measured on a Zen 3, with weights that were not in its caches.
_FEWEST_MULTIPLICATIONS = 1 << 20  # Below this, starting oneDNN takes longer than the work.
_FEWEST_ROWS = 4  # With fewer, reading the weights takes all the time.
_SWAP_RATIO = 4  # Swapped operands give a transposed result, which the next kernel pays for.
_ROWS_TO_CONVOLVE, _COLUMNS_TO_CONVOLVE = 512, 32  # With fewer, the linear kernel is faster.
_MOST_TERMS_TO_CONVOLVE = 2560  # With more, some sizes run at a third of the usual speed.
_FILTER_BLOCK = 16  # 80 filters run 1.4 times as fast as 77.

Lowering = Callable[..., Any]


def lowerings(cpu_level: str) -> dict[Any, Lowering]:
    """Our ways to lower the operators. Each returns `None` for a case that it leaves to torch."""
    products = _Products(_computing_dtypes(cpu_level))
    return {
        _aten.convolution.default: products.convolution,
        _aten.addmm.default: products.addmm,
        _aten.mm.default: products.mm,
        _aten.bmm.default: products.bmm,
    }


def _computing_dtypes(cpu_level: str) -> dict[torch.dtype, torch.dtype]:
    """For each dtype that goes to oneDNN, the dtype in which it is computed."""
    if cpu_level not in ("x86-64-v3", "x86-64-v4") or not torch.backends.mkldnn.is_available():
        return {}
    dtypes = {torch.float32: torch.float32}
    # This asks the builder's CPU. A graph for a lower level may well serve on one like it.
    if not _mkldnn._is_mkldnn_bf16_supported():
        # torch's own 16-bit kernels are then many times slower than widening the operands.
        dtypes |= {torch.bfloat16: torch.float32, torch.float16: torch.float32}
    elif cpu_level == "x86-64-v4":
        dtypes[torch.bfloat16] = torch.bfloat16
    return dtypes


class _Products:
    """The lowerings for one CPU level. They go by the traced sizes, and are right at any size."""

    def __init__(self, computed_in: dict[torch.dtype, torch.dtype]) -> None:
        self._computed_in = computed_in

    def convolution(
        self,
        image: Any,
        filters: Any,
        bias: Any,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        output_padding: Sequence[int],
        groups: int,
    ) -> Any:
        sizes = convert_shape_to_inductor(V.graph.current_node.meta["val"].shape)
        window, axes = Window(stride, padding, dilation), len(filters.get_size()) - 2
        constants = [*filters.get_size(), *stride, *padding, *dilation]
        if transposed or groups != 1 or axes < 2 or has_free_symbols(constants):
            return None
        if any(len(each) != axes for each in (*window, sizes[2:])):
            return None
        dtype = self._dtype_for(image, math.prod([*sizes, *filters.get_size()[1:]]))
        if dtype is None:
            return None

        given = image.get_dtype()
        image, filters, bias = _cast((image, filters, bias), dtype)
        pixels, channels = math.prod([sizes[0], *sizes[2:]]), sizes[1]
        is_one_pixel = math.prod(filters.get_size()[2:]) == 1
        if dtype == torch.float32 and (is_one_pixel or _is_much_smaller(pixels, channels)):
            result = _convolve_as_product(image, filters, bias, window, sizes)
        else:
            result = onednn.convolve(image, filters, bias, window, sizes)
        return _rounded(result, given)

    def addmm(self, bias: Any, left: Any, right: Any, *, alpha: Any = 1, beta: Any = 1) -> Any:
        if (alpha, beta) != (1, 1) or [*bias.get_size()] != [right.get_size()[1]]:
            return None
        return self._multiply(left, right, bias)

    def mm(self, left: Any, right: Any) -> Any:
        return self._multiply(left, right, None)

    def bmm(self, left: Any, right: Any) -> Any:
        """A linear layer becomes a `bmm` if its input is transposed, as in a VAE's attention."""
        batch, rows, terms = left.get_size()
        if batch != 1 and traced_size(_traced_right().stride(0)) != 0:
            return None
        flat = lowering.view(lowering.clone(left), [batch * rows, terms])
        result = self._multiply(flat, lowering.select(right, 0, 0), None)
        if result is None:
            return None
        return lowering.view(result, [batch, rows, right.get_size()[2]])

    def _multiply(self, left: Any, right: Any, bias: Any) -> Any:
        (rows, terms), columns = left.get_size(), right.get_size()[1]
        dtype = self._dtype_for(left, rows * terms * columns)
        if dtype != torch.float32:  # Where the CPU has 16-bit products, torch uses oneDNN itself.
            return None
        is_like_weight = traced_size(_traced_right().stride(-2)) == 1
        if not is_like_weight or min(traced_size(rows), traced_size(columns)) < _FEWEST_ROWS:
            return None
        operands = _cast((left, lowering.permute(right, [1, 0]), bias), dtype)
        return _rounded(_linear(*operands), left.get_dtype())

    def _dtype_for(self, operand: Any, multiplications: Any) -> torch.dtype | None:
        """The dtype to compute in, or `None` to leave the operation to torch."""
        if free_unbacked_symbols(multiplications):
            return None
        if traced_size(multiplications) < _FEWEST_MULTIPLICATIONS:
            return None
        return self._computed_in.get(operand.get_dtype())


def _traced_right() -> Any:
    """The traced tensor of the current product's right operand."""
    node: Any = V.graph.current_node.args[-1]
    return node.meta["val"]


def _is_much_smaller(size: Any, other: Any) -> bool:
    return traced_size(size) * _SWAP_RATIO < traced_size(other)


def _linear(inputs: Any, weights: Any, bias: Any) -> Any:
    """`inputs @ weights.T + bias`."""
    if not _is_much_smaller(inputs.get_size()[0], weights.get_size()[0]):
        return _product(inputs, weights, bias)
    result = lowering.permute(_product(weights, inputs, None), [1, 0])
    return result if bias is None else lowering.add(result, bias)


def _product(left: Any, right: Any, bias: Any) -> Any:
    """`left @ right.T + bias`, where `right` is the operand that oneDNN copies."""
    (rows, terms), columns = left.get_size(), right.get_size()[0]
    if (
        traced_size(rows) < _ROWS_TO_CONVOLVE
        or traced_size(columns) < _COLUMNS_TO_CONVOLVE
        or traced_size(terms) > _MOST_TERMS_TO_CONVOLVE
    ):
        return onednn.linear(left, right, bias)
    if bias is not None or has_free_symbols(columns) or columns % _FILTER_BLOCK == 0:
        return onednn.convolve_rows(left, right, bias)
    padded = lowering.constant_pad_nd(right, [0, 0, 0, -columns % _FILTER_BLOCK])
    return lowering.slice_(onednn.convolve_rows(left, padded, None), 1, 0, columns)


def _convolve_as_product(
    image: Any, filters: Any, bias: Any, window: Window, sizes: Sequence[Any]
) -> Any:
    """Multiplies the filters by a matrix with a row for each of the image's patches."""
    batch, channels, *space = sizes
    axes = len(space)
    patches = _patches(image, filters.get_size()[2:], window, space)
    if onednn.is_channels_last(filters):  # The terms must be in the order of the filters' memory.
        filters = lowering.permute(filters, [0, *range(2, axes + 2), 1])
        patches = lowering.permute(patches, [*range(axes + 1), *range(-axes, 0), axes + 1])
    terms = math.prod(filters.get_size()[1:])
    patches = lowering.view(onednn.row_major(patches), [batch * math.prod(space), terms])
    result = _linear(patches, lowering.view(filters, [channels, terms]), bias)
    result = lowering.view(result, [batch, *space, channels])
    return lowering.permute(result, [0, axes + 1, *range(1, axes + 1)])


def _patches(image: Any, kernel: Sequence[Any], window: Window, space: Sequence[Any]) -> Any:
    """A view of the padded image, with the sizes `[batch, *space, channels, *kernel]`."""
    if any(window.padding):
        sides = [each for each in reversed(window.padding) for _ in range(2)]
        image = lowering.constant_pad_nd(image, sides)
    image = onednn.channels_last(image)
    (batch, channels), layout = image.get_size()[:2], image.get_layout()
    by_image, by_channel, *by_pixel = layout.stride
    by_patch = [each * step for each, step in zip(by_pixel, window.stride, strict=True)]
    by_tap = [each * step for each, step in zip(by_pixel, window.dilation, strict=True)]
    sizes = [batch, *space, channels, *kernel]
    return onednn.view(image, sizes, [by_image, *by_patch, by_channel, *by_tap])


def _cast(tensors: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    return [None if each is None else lowering.to_dtype(each, dtype) for each in tensors]


def _rounded(result: Any, dtype: torch.dtype) -> Any:
    """Casts a result back. Inductor would skip a plain cast's rounding in the next operation."""
    if result.get_dtype() == dtype:
        return result

    def cast(value: Any) -> Any:
        return ops.to_dtype(ops.to_dtype(value, dtype, use_compute_types=False), dtype)

    return lowering.make_pointwise(cast, override_return_dtype=dtype)(result)
