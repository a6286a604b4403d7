"""Compares a new graph's output with the eager one."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from warmpipe.graph import evidence
from warmpipe.graph.faults import BadMoment, Disagreement
from warmpipe.graph.switches import dtype_name

# The largest relative error, in the L2 norm. Fused kernels add in another order, so each is some
# tens of the dtype's rounding steps; float32 allows for deep networks and for fast `exp` and `sin`.
_TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "float16": 2e-2, "bfloat16": 1e-1, "bf16": 1e-1}
# Where a layer quantizes its input, the least difference can round an element to the next step, and
# that flips more of them in the next layer. The error then settles at the quantizer's own noise.
_INT8_ACTIVATIONS, _FLOAT8_ACTIVATIONS = 5e-2, 1e-1
_WORST_ELEMENT_FACTOR = 5

EVIDENCE_NOTE = ". The inputs and both outputs are in"


def tolerance(
    dtypes: Iterable[torch.dtype],
    switches: Mapping[str, str],
    activations: Iterable[torch.dtype] = (),
) -> float:
    """The relative error allowed for the least precise arithmetic that takes part.

    `activations` are the dtypes that quantized layers round their inputs to.
    """
    names = "float32", *map(dtype_name, dtypes), *switches.values()
    flips = (_FLOAT8_ACTIVATIONS if d.is_floating_point else _INT8_ACTIVATIONS for d in activations)
    return max([*(_TOLERANCES.get(name, 0) for name in names), *flips])


def require_comparable(eager: Sequence[torch.Tensor], inputs: Iterable[torch.Tensor]) -> None:
    """Raises `BadMoment` if these values could not show whether a graph is right."""
    spoiled = [t for t in eager if t.is_floating_point() and t.layout == torch.strided]
    spoiled = [t for t in spoiled if not _widened(t).isfinite().all()]
    if not spoiled:
        return
    if any(not _widened(t).isfinite().any() for t in spoiled) or (
        any(t.isnan().any() for t in spoiled)
        and not all(_widened(t).isfinite().all() for t in inputs)
    ):
        raise BadMoment("the eager output is NaN or infinite, so there is nothing to compare with")


def require_agreement(
    compiled: Sequence[torch.Tensor],
    eager: Sequence[torch.Tensor],
    allowed: float,
    inputs: Mapping[str, torch.Tensor] | None = None,
) -> None:
    """Raises `Disagreement`. Given the inputs, it keeps them and both outputs in a file."""
    if len(compiled) != len(eager):
        raise Disagreement(f"the graph gave {len(compiled)} outputs, and eager code {len(eager)}")
    for index, (actual, expected) in enumerate(zip(compiled, eager, strict=True)):
        if problem := _problem(actual, expected, allowed):
            file = inputs is not None and evidence.keep(
                {f"input.{name}": tensor for name, tensor in inputs.items()}
                | {f"compiled.{place}": tensor for place, tensor in enumerate(compiled)}
                | {f"eager.{place}": tensor for place, tensor in enumerate(eager)}
            )
            note = f"{EVIDENCE_NOTE} {file}" if file else ""
            raise Disagreement(
                f"output {index} of the graph disagrees with eager code: {problem}{note}"
            )


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in a dtype that has every operator, which 8-bit floats don't."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _problem(actual: torch.Tensor, expected: torch.Tensor, allowed: float) -> str | None:
    got, wanted = (f"{t.dtype} {list(t.shape)} on {t.device}" for t in (actual, expected))
    if got != wanted:
        return f"it is {got}, not {wanted}"
    actual, expected = _widened(actual), _widened(expected)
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
