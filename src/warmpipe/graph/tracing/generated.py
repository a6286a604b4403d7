"""Lists the operators that Inductor may generate code for. A graph calls torch for any other.

Inductor's versions of many operators are right only for ordinary values: they drop a range check,
or treat NaN and infinity differently. `tests/graph/test_operator_samples.py` compares each operator
that is listed here with eager code, on extreme values too.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from warmpipe.graph.torch_compat import internals

_MOVING = """
    broadcast_tensors cat clone concat concatenate constant_pad_nd copy dropout fill flip hstack
    masked_fill meshgrid pad pixel_shuffle pixel_unshuffle repeat repeat_interleave roll stack tile
    tril triu type_as vstack where zero _to_copy _unsafe_view lift_fresh_copy complex
"""
_MAKING = """
    arange empty empty_like empty_strided eye full full_like linspace new_empty new_full new_ones
    new_zeros ones ones_like scalar_tensor zeros zeros_like
"""
_INDEXING = """
    embedding gather index index_add index_copy index_fill index_put index_select one_hot scatter
    scatter_add
"""
_ARITHMETIC = """
    abs add addcmul ceil clamp clamp_max clamp_min clip cos div divide exp floor log
    log1p maximum minimum mul multiply nan_to_num neg pow reciprocal round rsqrt rsub sin
    sqrt square sub true_divide
"""
_LOGIC = """
    all and any bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor eq ge gt iand ior isfinite isinf isnan le logical_and logical_not logical_or
    lshift lt ne or rshift xor
"""
_ACTIVATIONS = "elu gelu glu hardtanh leaky_relu mish relu sigmoid silu softmax softplus tanh"
_REDUCTIONS = "amax amin cumsum linalg_vector_norm max mean min sum var"
_LAYERS = """
    addmm avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm bmm conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum group_norm layer_norm
    linear matmul mm outer rms_norm scaled_dot_product_attention upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d
"""
# Inductor has no version of these. The library calls torch's kernels without going through Python.
_CALLED = """
    _int_mm _scaled_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int8pack_mm polar
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention
"""

_KINDS = _MOVING, _MAKING, _INDEXING, _ARITHMETIC, _LOGIC, _ACTIVATIONS, _REDUCTIONS, _LAYERS
NAMES = frozenset(name.strip("_") for kind in (*_KINDS, _CALLED) for name in kind.split())

_FOR_INTEGERS = ("floor_divide", "floordiv", "fmod", "remainder")
# A callback can't declare a size that depends on data, and random operators are refused later.
_NOT_FOR_CALLING = {torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}


def is_left_to_torch(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a graph must call torch's own kernel for this aten operation."""
    if not internals.is_operator(operator) or operator.namespace != "aten":
        return False
    name = operator.overloadpacket.__name__.strip("_")
    if name in _FOR_INTEGERS or kwargs.get("rounding_mode") == "floor":
        return any(type(a) is float or (torch.is_tensor(a) and a.is_floating_point()) for a in args)
    if name in ("masked_fill", "index_fill") and torch.is_tensor(args[-1]):
        return bool(args[-1].dtype != args[0].dtype)  # Eager code checks that the value fits.
    if name == "pow" and torch.is_tensor(args[1]):
        return not args[1].is_floating_point()
    if name == "linspace" and (dtype := kwargs.get("dtype")):
        return not dtype.is_floating_point
    if name in NAMES:
        return name.startswith("upsample") and not _has_whole_scales(args)
    is_view = internals.returns_views(operator) or torch.Tag.inplace_view in operator.tags
    return internals.returns_tensors(operator) and not (
        is_view or _NOT_FOR_CALLING & {*operator.tags}
    )


def _has_whole_scales(args: Sequence[Any]) -> bool:
    """Whether all scales are whole. At some sizes, only eager code ignores a fractional scale."""
    return all(each.is_integer() for each in internals.leaves(args) if type(each) is float)
