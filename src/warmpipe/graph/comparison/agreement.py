"""Compares a graph's output with the eager one."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from warmpipe.graph.comparison import evidence, pieces
from warmpipe.graph.errors import BadMoment, Disagreement

EVIDENCE_NOTE = ". The inputs and both outputs are in"


class Distance(NamedTuple):
    """The error of a tensor, relative to the magnitude of the expected one."""

    overall: float = 0
    """The error of the whole tensor, in the L2 norm."""
    worst: float = 0
    """The error of the element that is furthest off."""


class Problem(NamedTuple):
    """How one output differs from eager code's."""

    output: int
    cause: str


# A graph's error may be this many times eager code's own noise. A single element varies more.
_ALLOWED = Distance(2, 8)
# Noise counts as at least this many of an output's last places, so that most sound graphs pass
# before it is measured. On `tools/bench faults`, 8 in float32 catches no more faults than 64 does.
_LEAST_OF_WIDE, _LEAST_OF_NARROW = 64, 0.5
# With made-up weights, each model of that benchmark has more noise than this, in last places.
_LEAST_OF_MADE_UP = 1.25


def noise_of_made_up(eager: torch.Tensor) -> Distance:
    """The noise that an output has at least, if it was computed with made-up weights."""
    if eager.dtype not in (torch.float16, torch.bfloat16):
        return Distance()
    noise = _LEAST_OF_MADE_UP * torch.finfo(eager.dtype).eps
    return Distance(noise, noise)


def require_comparable(eager: Sequence[torch.Tensor], inputs: Iterable[torch.Tensor]) -> None:
    """Raises `BadMoment` if these eager outputs can't be used to check a graph.

    That is so if an output has no finite value, or if it has a NaN and an input is not finite.
    """
    not_finite = [t for t in eager if t.layout == torch.strided and not is_finite(t)]
    if any(not _has(t, torch.isfinite) for t in not_finite) or (
        any(_has(t, torch.isnan) for t in not_finite) and not all(map(is_finite, inputs))
    ):
        raise BadMoment("the eager output is NaN or infinite, so there is nothing to compare with")


def problem(
    compiled: Sequence[torch.Tensor], eager: Sequence[torch.Tensor], noise: Sequence[Distance]
) -> Problem | None:
    """Says how the outputs differ, or returns `None` if rounding explains it."""
    for index, compared in enumerate(zip(compiled, eager, noise, strict=True)):
        if cause := _cause(*compared):
            return Problem(index, cause)
    return None


def disagreement(
    found: Problem,
    values: str,
    compiled: Sequence[torch.Tensor],
    eager: Sequence[torch.Tensor],
    inputs: Mapping[str, torch.Tensor] | None,
) -> Disagreement:
    """The error for a problem. If `inputs` are given, it saves them and both outputs."""
    file = inputs is not None and evidence.keep(
        {f"input.{name}": tensor for name, tensor in inputs.items()}
        | {f"compiled.{place}": tensor for place, tensor in enumerate(compiled)}
        | {f"eager.{place}": tensor for place, tensor in enumerate(eager)}
    )
    note = f"{EVIDENCE_NOTE} {file}" if file else ""
    return Disagreement(
        f"output {found.output} of the graph disagrees with eager code{values}: {found.cause}{note}"
    )


def distance(actual: torch.Tensor, expected: torch.Tensor) -> Distance:
    """Returns the relative error, over the elements that are finite in both tensors."""
    if not expected.numel() or actual.shape != expected.shape:
        return Distance()
    norms, peaks = [], []
    for piece, reference in _pairs(actual, expected):
        finite = reference.isfinite() & piece.isfinite()
        wide = torch.promote_types(reference.dtype, torch.float64)
        piece, reference = (each.to(wide).where(finite, 0) for each in (piece, reference))
        error, size = (piece - reference).abs(), reference.abs()
        norms.append(torch.stack([error.norm(), size.norm()]))
        peaks.append(torch.stack([error.max(), size.max()]))
    pairs = torch.stack(norms).norm(dim=0).tolist(), torch.stack(peaks).amax(dim=0).tolist()
    return Distance(*(error and (error / size if size else math.inf) for error, size in pairs))


def allowed(noise: Distance, dtype: torch.dtype) -> Distance:
    """The largest error that an output may have, given eager code's own noise."""
    least = _least_noise(dtype) if dtype.is_floating_point or dtype.is_complex else 0
    pairs = zip(_ALLOWED, noise, strict=True)
    return Distance(*(factor * max(own, least) for factor, own in pairs))


def is_finite(tensor: torch.Tensor) -> bool:
    return not _has(tensor, lambda piece: ~piece.isfinite())


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """Casts 8-bit floats to float32, since torch lacks most operators for them."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _has(tensor: torch.Tensor, test: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    return any(test(_widened(piece)).any() for (piece,) in pieces.of(tensor))


def _cause(actual: torch.Tensor, expected: torch.Tensor, noise: Distance) -> str | None:
    """Says how an output differs from the eager one, or returns `None` if they agree."""
    got, wanted = (f"{t.dtype} {list(t.shape)}" for t in (actual, expected))
    if got != wanted:
        return f"it is {got}, not {wanted}"
    if all(torch.equal(*pair) for pair in _pairs(actual, expected)):
        return None
    is_integer = not (expected.is_floating_point() or expected.is_complex())
    if is_integer and not noise.overall:
        return "its integers differ"
    if not _has(expected, torch.isfinite):
        return "the eager output is all NaN or infinite, so there is nothing to compare with"
    if not all(torch.equal(a.isfinite(), b.isfinite()) for a, b in _pairs(actual, expected)):
        return "they have NaN or infinite values in different places"
    error, most = distance(actual, expected), allowed(noise, expected.dtype)
    for found, own, limit, name in zip(error, noise, most, ("", "worst element's "), strict=True):
        if found > limit:
            return f"the {name}relative error is {found:.2g}, where rounding explains {own:.2g}"
    return None


def _least_noise(dtype: torch.dtype) -> float:
    places = _LEAST_OF_WIDE if dtype.itemsize > 2 else _LEAST_OF_NARROW
    return places * torch.finfo(dtype).eps


def _pairs(
    actual: torch.Tensor, expected: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for piece, reference in pieces.of(actual, expected):
        yield _widened(piece), _widened(reference.to(piece.device))
