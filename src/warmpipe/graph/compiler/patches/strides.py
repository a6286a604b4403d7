"""Makes a library check the strides of each result that it gets from torch.

Which strides a convolution or an attention returns depends on the back end that torch picks at run
time, and that on global flags, the thread count and the device. Kernels would silently misread
another layout. So the library looks at each result, and copies one that differs.
"""

from typing import Any

from torch._inductor import ir
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from warmpipe.graph.torch_compat.patching import Patch, refuse

HELPER = """
static void warmpipe_conform(
    RAIIAtenTensorHandle& tensor,
    std::initializer_list<int64_t> sizes,
    std::initializer_list<int64_t> strides) {
  int64_t rank, count, *has_sizes, *has_strides;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_numel(tensor, &count));
  if (count == 0) return;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &rank));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &has_sizes));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &has_strides));
  bool same_sizes = rank == static_cast<int64_t>(sizes.size()), same_strides = true;
  for (int64_t axis = 0; same_sizes && axis < rank; axis++) {
    same_sizes = has_sizes[axis] == sizes.begin()[axis];
    same_strides &= has_sizes[axis] == 1 || has_strides[axis] == strides.begin()[axis];
  }
  if (!same_sizes) throw std::runtime_error("an operator returned a shape that it did not declare");
  if (same_strides) return;
  int32_t dtype, device, index;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &dtype));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor, &device));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor, &index));
  AtenTensorHandle made;
  AOTI_TORCH_ERROR_CODE_CHECK(
      aoti_torch_empty_strided(rank, sizes.begin(), strides.begin(), dtype, device, index, &made));
  RAIIAtenTensorHandle copy(made);
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy, tensor, 0));
  tensor = std::move(copy);
}
"""


class Checks:
    """Has Inductor write the checks, and proves that it has."""

    def __init__(self) -> None:
        seen = self.seen = set[str]()

        def codegen_size_asserts(self: Any, wrapper: Any) -> None:
            seen.add(self.get_name())
            emit_check(self, wrapper)

        Patch(ir.ExternKernel, "codegen_size_asserts", codegen_size_asserts)

    def prove(self, graph: Any) -> None:
        checked = {*self.seen, *graph.removed_buffers}
        for each in graph.operations:
            is_result = isinstance(each, ir.ExternKernelAlloc | ir.MultiOutput)
            is_own = getattr(each, "skip_size_stride_alignment_checks", False)  # Of a subgraph.
            is_tensor = is_result and isinstance(each.layout, ir.Layout) and not is_own
            if is_tensor and each.get_name() not in checked:
                refuse(f"does not let the strides of {each.op_overload or 'a result'} be checked")


def emit_check(kernel: Any, wrapper: Any) -> None:
    """Writes a call of the helper, in place of Inductor's assertion, which a library skips."""
    sizes, strides = kernel.get_size(), kernel.get_stride()
    tags = getattr(kernel.op_overload, "tags", ())
    is_declared = not any(tag.name == "inplace_view" for tag in tags)
    # A size that depends on data is read from this very result, on the next line.
    is_known = isinstance(kernel, ir.MultiOutput) or not free_unbacked_symbols([*sizes, *strides])
    if sizes and is_declared and is_known:
        layout = ", ".join(map(wrapper.codegen_shape_tuple, (sizes, strides)))
        wrapper.writeline(f"warmpipe_conform({kernel.get_name()}, {layout});")
