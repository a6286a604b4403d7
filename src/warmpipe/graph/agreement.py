"""Compares a new graph's output with the eager one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from warmpipe.graph import evidence, pieces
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
    spoiled = [t for t in spoiled if not _is_finite(t)]
    if any(not _has(t, torch.isfinite) for t in spoiled) or (
        any(_has(t, torch.isnan) for t in spoiled) and not all(map(_is_finite, inputs))
    ):
        raise BadMoment("the eager output is NaN or infinite, so there is nothing to compare with")


def require_agreement(
    compiled: Sequence[torch.Tensor],
    eager: Sequence[torch.Tensor],
    allowed: float,
    inputs: Mapping[str, torch.Tensor] | None = None,
) -> None:
    """Raises `Disagreement`. Given the inputs, it keeps them and both outputs in a file.

    The eager outputs may lie on another device. It works in pieces, and so takes little memory.
    """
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


def _has(tensor: torch.Tensor, test: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    return any(test(_widened(piece)).any() for (piece,) in pieces.of(tensor))


def _is_finite(tensor: torch.Tensor) -> bool:
    return not _has(tensor, lambda piece: ~piece.isfinite())


def _problem(actual: torch.Tensor, expected: torch.Tensor, allowed: float) -> str | None:
    got, wanted = (f"{t.dtype} {list(t.shape)}" for t in (actual, expected))
    if got != wanted:
        return f"it is {got}, not {wanted}"
    if all(torch.equal(*pair) for pair in _pairs(actual, expected)):
        return None
    if not (expected.is_floating_point() or expected.is_complex()):
        return "its integers differ"
    if not _has(expected, torch.isfinite):
        return "the eager output is all NaN or infinite, so there is nothing to compare with"
    norms, peaks = [], []
    for piece, reference in _pairs(actual, expected):
        finite = reference.isfinite()
        if not torch.equal(piece.isfinite(), finite):
            return "they have NaN or infinite values in different places"
        wide = torch.promote_types(reference.dtype, torch.float64)
        piece, reference = (each.where(finite, 0).to(wide) for each in (piece, reference))
        error, size = (piece - reference).abs(), reference.abs()
        norms.append(torch.stack([error.norm(), size.norm()]))
        peaks.append(torch.stack([error.max(), size.max()]))
    overall = float(torch.div(*torch.stack(norms).norm(dim=0)))
    worst = float(torch.div(*torch.stack(peaks).amax(dim=0)))
    if overall > allowed or worst > allowed * _WORST_ELEMENT_FACTOR:
        return f"the relative error is {overall:.2g} (worst element {worst:.2g}), over {allowed:g}"
    return None


def _pairs(
    actual: torch.Tensor, expected: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for piece, reference in pieces.of(actual, expected):
        yield _widened(piece), _widened(reference.to(piece.device))
