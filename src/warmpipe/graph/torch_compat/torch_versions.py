"""All that warmpipe does differently under different versions of torch."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from warmpipe.graph.torch_compat.patching import Patch, original

_backends: Any = torch.backends

_HAS_PRECISIONS = hasattr(_backends, "fp32_precision")  # Since 2.9.
_MATMUL_PRECISIONS = {"highest": "none", "high": "tf32", "medium": "bf16"}

FORGETS_FAILED_CAPTURES = torch.__version__ < "2.12"
"""Whether a CUDA graph whose capture failed never gives up its share of the memory pool."""

# Inductor 2.8 declares kernels that take float8 in a source file that lacks these headers.
MISSING_INCLUDES = "".join(
    f"#include <c10/util/Float8_{kind}.h>\n"
    for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
    if torch.__version__.startswith("2.8.")
)


class CompileFriendlyMode(TorchDispatchMode):
    """A dispatch mode under which `torch.compile` still works, as flex attention needs.

    Under any other mode, `torch.compile` permanently gives up on the code that it meets.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        return not hasattr(TorchDispatchMode, "ignore_compile_internals")


def float32_precisions(device_type: str) -> tuple[str, str]:
    """Returns the precision of float32 in matrix products and in convolutions, such as "tf32"."""
    if _HAS_PRECISIONS:
        if device_type == "cuda":
            return _backends.cuda.matmul.fp32_precision, _backends.cudnn.conv.fp32_precision
        return _backends.mkldnn.matmul.fp32_precision, _backends.mkldnn.conv.fp32_precision
    if device_type == "cuda":
        matmul, conv = _backends.cuda.matmul.allow_tf32, _backends.cudnn.allow_tf32
        return "tf32" if matmul else "none", "tf32" if conv else "none"
    return _MATMUL_PRECISIONS[torch.get_float32_matmul_precision()], "none"


def set_float32_precisions(device_type: str, matmul: str, conv: str) -> None:
    if device_type == "cuda":
        # Inductor reads the older flags, which raise unless they agree with the newer ones.
        _backends.cuda.matmul.allow_tf32 = matmul == "tf32"
        _backends.cudnn.allow_tf32 = conv == "tf32"
    elif _HAS_PRECISIONS:
        _backends.mkldnn.matmul.fp32_precision = matmul
        _backends.mkldnn.conv.fp32_precision = conv
    else:
        torch.set_float32_matmul_precision({v: k for k, v in _MATMUL_PRECISIONS.items()}[matmul])


def unguarded_module(program: torch.export.ExportedProgram) -> torch.fx.GraphModule:
    """Returns the program as a module, without the input checks that torch 2.9 began to add."""
    takes_it = "check_guards" in inspect.signature(program.module).parameters
    return program.module(check_guards=False) if takes_it else program.module()


def deciding_slices() -> Iterator[tuple[object, str, Callable[..., Any]]]:
    """Yields a patch that lets a dynamic size end a slice, as in Wan's `table[:frames]`.

    Where torch 2.11 can't prove that the end lies inside the tensor, it makes the slice's length
    depend on data, and the export soon fails. The patch makes it a condition of the graph.
    """
    from torch._subclasses import fake_impls
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    if (resolve := getattr(fake_impls, "_compute_slice_index", None)) is None:
        return

    def resolve_by_condition(size: Any, index: Any) -> Any:
        found = resolve(size, index)
        if found is None and not free_unbacked_symbols([size, index]) and 0 <= index <= size:
            return index
        return found

    yield fake_impls, "_compute_slice_index", resolve_by_condition


def reduction_kind(boxed: Any) -> int | None:
    """The number of a c10d operator's `ReduceOp`, or `None` if torch does not tell, as in 2.8."""
    return int(boxed.op()) if hasattr(boxed, "op") else None


def share_operator_list(lowered: Any, parent: Any) -> None:
    """Makes a subgraph use its parent's list of operators. In torch 2.8 it starts its own."""
    if hasattr(parent, "extern_kernel_nodes"):
        lowered.extern_kernel_nodes = parent.extern_kernel_nodes


def traced_size(size: Any) -> int:
    """The value that a size had in the traced call. Asking adds no condition to the graph."""
    from torch._inductor.virtualized import V

    known: Any = V.graph.sizevars
    hint = getattr(known, "optimization_hint", None) or known.size_hint
    return int(hint(size.node.expr if isinstance(size, torch.SymInt) else size, fallback=1))


def fix_inductor_rounding() -> None:
    """Fixes Inductor 2.8 in the compiler child: on a CPU, it skips roundings of eager code."""
    from torch._inductor.codegen import cpp

    convert = original(cpp.CppVecOverrides, "to_dtype")

    def to_dtype(x: Any, dtype: Any, src_dtype: Any = None, *_: object, **__: object) -> Any:
        return convert(x, dtype, src_dtype)

    if "use_compute_types" not in inspect.signature(convert).parameters:
        Patch(cpp.CppVecOverrides, "to_dtype", staticmethod(to_dtype))
        Patch(cpp.CppKernel, "cache_dtype_convert", lambda *_: None)  # It would skip the rounding.
