"""Compares a new graph's output with the eager one."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from warmpipe.graph.faults import Disagreement
from warmpipe.graph.switches import dtype_name

# The largest relative error, in the L2 norm. Fused kernels add in another order, so each is some
# tens of the dtype's rounding steps; float32 allows for deep networks and for fast `exp` and `sin`.
_TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "float16": 2e-2, "bfloat16": 1e-1, "bf16": 1e-1}
_WORST_ELEMENT_FACTOR = 5


def tolerance(dtypes: Iterable[torch.dtype], switches: Mapping[str, str]) -> float:
    """The relative error allowed for the least precise arithmetic that takes part."""
    names = "float32", *map(dtype_name, dtypes), *switches.values()
    return max(_TOLERANCES.get(name, 0) for name in names)


def require_agreement(
    compiled: Sequence[torch.Tensor], eager: Sequence[torch.Tensor], allowed: float
) -> None:
    if len(compiled) != len(eager):
        raise Disagreement(f"the graph gave {len(compiled)} outputs, and eager code {len(eager)}")
    for index, (actual, expected) in enumerate(zip(compiled, eager, strict=True)):
        if problem := _problem(actual, expected, allowed):
            raise Disagreement(f"output {index} of the graph disagrees with eager code: {problem}")


def _problem(actual: torch.Tensor, expected: torch.Tensor, allowed: float) -> str | None:
    got, wanted = (f"{t.dtype} {list(t.shape)} on {t.device}" for t in (actual, expected))
    if got != wanted:
        return f"it is {got}, not {wanted}"
    if torch.equal(actual, expected):
        return None
    if not (expected.is_floating_point() or expected.is_complex()):
        return "its integers differ"
    finite = expected.isfinite()
    if not finite.any():
        return "the eager output is all NaN or infinite, so there is nothing to compare with"
    if not torch.equal(actual.isfinite(), finite):
        return "they have NaN or infinite values in different places"
    wide = torch.promote_types(expected.dtype, torch.float64)
    reference = expected[finite].to(wide)
    error, size = (actual[finite].to(wide) - reference).abs(), reference.abs()
    overall, worst = float(error.norm() / size.norm()), float(error.max() / size.max())
    if overall > allowed or worst > allowed * _WORST_ELEMENT_FACTOR:
        return f"the relative error is {overall:.2g} (worst element {worst:.2g}), over {allowed:g}"
    return None
