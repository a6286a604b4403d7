"""Calls of torch's oneDNN operators, as nodes of Inductor's graph."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir, lowering, mkldnn_ir
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily

_mkldnn: Any = torch.ops.mkldnn

# A descriptor is a C struct. By its length, the bytes of its padding, which oneDNN leaves unset.
_PADDING = {772: (*range(108, 112), *range(316, 320))}

HELPER = """
#include <torch/csrc/inductor/aoti_torch/c/shim_cpu.h>
using WarmpipeSizes = std::initializer_list<int64_t>;

// Returns a oneDNN tensor in the memory of a row-major one. It copies nothing.
static inline RAIIAtenTensorHandle warmpipe_onednn_view(
    AtenTensorHandle tensor, const char* descriptor, int64_t descriptor_bytes) {
  void* data;
  int64_t rank, *sizes, *strides;
  int32_t dtype;
  AtenTensorHandle view;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, &data));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &rank));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &dtype));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob_v2(
      data, rank, sizes, strides, 0, dtype, aoti_torch_device_type_cpu(), -1, &view,
      aoti_torch_layout__mkldnn(), reinterpret_cast<const uint8_t*>(descriptor), descriptor_bytes));
  return RAIIAtenTensorHandle(view);
}

static inline RAIIAtenTensorHandle warmpipe_convolve(
    AtenTensorHandle image, AtenTensorHandle filters, AtenTensorHandle bias,
    WarmpipeSizes stride, WarmpipeSizes padding, WarmpipeSizes dilation,
    WarmpipeSizes sizes, WarmpipeSizes strides) {
  constexpr int64_t mapped_afresh = 32 << 20;  // glibc never reuses a block of this many bytes.
  const int64_t axes = stride.size();
  int32_t dtype;
  AtenTensorHandle made;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(image, &dtype));
  int64_t bytes = aoti_torch_dtype_element_size(dtype);
  for (int64_t size : sizes) bytes *= size;
  if (bytes < mapped_afresh) {
    const char* algorithm = "";
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_mkldnn__convolution_pointwise(
        image, filters, bias ? &bias : nullptr, padding.begin(), axes, stride.begin(), axes,
        dilation.begin(), axes, 1, "none", nullptr, 0, &algorithm, &made));
    return RAIIAtenTensorHandle(made);
  }
  // torch's own result would lie in small pages. Only the operator that adds takes our buffer.
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      axes + 2, sizes.begin(), strides.begin(), dtype, aoti_torch_device_type_cpu(), -1, &made));
  RAIIAtenTensorHandle zeros(made);
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(zeros));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_mkldnn__convolution_pointwise_binary_(
      zeros, image, filters, bias ? &bias : nullptr, padding.begin(), axes, stride.begin(), axes,
      dilation.begin(), axes, 1, "add", nullptr, nullptr, nullptr, 0, nullptr, &made));
  return RAIIAtenTensorHandle(made);
}
"""


class Window(NamedTuple):
    """How filters move over an image. Each field has a number for each spatial axis."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


def convolve(image: Any, filters: Any, bias: Any, window: Window, sizes: Sequence[Any]) -> Any:
    """A convolution with a channels-last result of these sizes."""
    if is_channels_last(filters):
        filters, descriptor = channels_last(filters), None
    else:
        # Unless they come as a oneDNN tensor, torch copies them once more before oneDNN does.
        filters = row_major(filters)
        descriptor = _descriptor(tuple(map(int, filters.get_size())), filters.get_dtype())
    inputs = [channels_last(image), filters]
    if bias is not None:
        inputs.append(row_major(bias))
    strides = _channels_last_strides(sizes)
    layout = ir.FixedLayout(image.get_device(), image.get_dtype(), sizes, strides)
    return ir.TensorBox.create(_Convolution(layout, inputs, window, descriptor))


def convolve_rows(left: Any, right: Any, bias: Any) -> Any:
    """`left @ right.T + bias`, as a convolution. It reads `left` in place, and copies `right`."""
    (rows, terms), columns = left.get_size(), right.get_size()[0]
    image = view(row_major(left), [1, terms, rows, 1], [rows * terms, 1, terms, terms])
    filters = view(row_major(right), [columns, terms, 1, 1], [terms, 1, terms, terms])
    result = convolve(image, filters, bias, Window([1, 1], [0, 0], [1, 1]), [1, columns, rows, 1])
    return view(result, [rows, columns], [columns, 1])


def linear(left: Any, right: Any, bias: Any) -> Any:
    """`left @ right.T + bias`. It starts sooner than `convolve_rows`, and then runs slower."""
    bias = None if bias is None else row_major(bias)
    node = mkldnn_ir.LinearUnary.create(row_major(left), row_major(right), bias, "none", [], "")
    return ir.TensorBox.create(node)


def view(tensor: Any, sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    """Another view of a tensor's memory, from the same first element."""
    storage, has = ir.as_storage_and_layout(tensor)
    sizes, strides = [*map(sympy.sympify, sizes)], [*map(sympy.sympify, strides)]
    layout = ir.FixedLayout(has.device, has.dtype, sizes, strides, has.offset)
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=layout))


def row_major(tensor: Any) -> Any:
    return _laid_out(tensor, ir.FlexibleLayout.contiguous_strides(tensor.get_size()))


def channels_last(tensor: Any) -> Any:
    return _laid_out(tensor, _channels_last_strides(tensor.get_size()))


def is_channels_last(tensor: Any) -> bool:
    return _has_strides(tensor, _channels_last_strides(tensor.get_size()))


def _channels_last_strides(sizes: Sequence[Any]) -> list[Any]:
    batch, channels, *space = sizes
    outer, *middle, inner = ir.FlexibleLayout.contiguous_strides([batch, *space, channels])
    return [outer, inner, *middle]


def _has_strides(tensor: Any, strides: Sequence[Any]) -> bool:
    """Whether it lies in memory with these strides. Asking fixes its layout for good."""
    if not ir.is_storage_and_layout(tensor):
        return False
    layout = ir.as_storage_and_layout(tensor)[1]
    same = V.graph.sizevars.statically_known_equals
    axes = zip(layout.size, layout.stride, strides, strict=True)
    return all(same(size, 1) or same(has, wanted) for size, has, wanted in axes)


def _laid_out(tensor: Any, strides: Sequence[Any]) -> Any:
    """The tensor in memory, with these very strides, since torch reads those of size 1 too."""
    if isinstance(tensor.data, ir.StorageBox):
        tensor.realize()
    if not (_has_open_layout(tensor) or _has_strides(tensor, strides)):
        tensor = lowering.clone(tensor)
        tensor.realize()
    if _has_open_layout(tensor):
        tensor.data.data.freeze_layout_with_exact_strides(strides)
    return view(tensor, tensor.get_size(), strides)


def _has_open_layout(tensor: Any) -> bool:
    """Whether it is a whole buffer that a generated kernel fills, in any layout that we choose."""
    if not isinstance(tensor.data, ir.StorageBox):
        return False
    buffer = tensor.data.data
    return isinstance(buffer, ir.ComputedBuffer) and isinstance(buffer.layout, ir.FlexibleLayout)


@functools.cache
def _descriptor(sizes: tuple[int, ...], dtype: torch.dtype) -> str:
    """oneDNN's description of a row-major tensor, as C++ arguments: its text and its length."""
    with unset_fake_temporarily():
        tensor = torch.empty(sizes, dtype=dtype).to_mkldnn()
        codes = _mkldnn._get_mkldnn_serialized_md(tensor).tolist()
    for place in _PADDING.get(len(codes), ()):  # Leftovers of this process must not get published.
        codes[place] = 0
    text = "".join(f"\\{code:o}" for code in codes)
    return f'"{text}", {len(codes)}'


class _Convolution(ir.ExternKernelAlloc):
    def __init__(self, layout: Any, inputs: Any, window: Window, descriptor: str | None) -> None:
        super().__init__(layout, inputs, python_kernel_name="warmpipe_convolve")
        self._window, self._descriptor = window, descriptor

    def codegen(self, wrapper: Any) -> None:
        inputs: Any = self.inputs
        image, filters, *bias = (each.codegen_reference() for each in inputs)
        if self._descriptor:
            filters = f"warmpipe_onednn_view({filters}, {self._descriptor})"
        lists = map(
            wrapper.codegen_shape_tuple, (*self._window, self.get_size(), self.get_stride())
        )
        arguments = ", ".join([image, filters, *(bias or ["nullptr"]), *lists])
        wrapper.writeline(f"auto {self.get_name()} = warmpipe_convolve({arguments});")
        self.codegen_size_asserts(wrapper)
