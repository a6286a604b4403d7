"""Compares a graph's output with the eager one."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from warmpipe.graph.comparison import evidence, pieces
from warmpipe.graph.errors import BadMoment, Disagreement

EVIDENCE_NOTE = ". The inputs and both outputs are in"


class Distance(NamedTuple):
    """How far a tensor is from another, relative to that one's size."""

    overall: float = 0
    """In the L2 norm."""
    worst: float = 0
    """Of the element that is furthest off."""


# How many times eager code's own noise a graph may be off. A single element is more up to chance.
_ALLOWED = Distance(2, 8)


def require_comparable(eager: Sequence[torch.Tensor], inputs: Iterable[torch.Tensor]) -> None:
    """Raises `BadMoment` if these values could not show whether a graph is right."""
    spoiled = [t for t in eager if t.layout == torch.strided and not is_finite(t)]
    if any(not _has(t, torch.isfinite) for t in spoiled) or (
        any(_has(t, torch.isnan) for t in spoiled) and not all(map(is_finite, inputs))
    ):
        raise BadMoment("the eager output is NaN or infinite, so there is nothing to compare with")


def require_agreement(
    compiled: Sequence[torch.Tensor],
    eager: Sequence[torch.Tensor],
    noise: Sequence[Distance],
    inputs: Mapping[str, torch.Tensor] | None = None,
    values: str = "",
) -> None:
    """Raises `Disagreement`. Given the inputs, it keeps them and both outputs in a file.

    The eager outputs may lie on another device. It works in pieces, and so takes little memory.
    """
    if len(compiled) != len(eager):
        raise Disagreement(f"the graph gave {len(compiled)} outputs, and eager code {len(eager)}")
    for index, compared in enumerate(zip(compiled, eager, noise, strict=True)):
        if problem := _problem(*compared):
            file = inputs is not None and evidence.keep(
                {f"input.{name}": tensor for name, tensor in inputs.items()}
                | {f"compiled.{place}": tensor for place, tensor in enumerate(compiled)}
                | {f"eager.{place}": tensor for place, tensor in enumerate(eager)}
            )
            note = f"{EVIDENCE_NOTE} {file}" if file else ""
            raise Disagreement(
                f"output {index} of the graph disagrees with eager code{values}: {problem}{note}"
            )


def distance(actual: torch.Tensor, expected: torch.Tensor) -> Distance:
    """Of the elements that are finite in both."""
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


def is_finite(tensor: torch.Tensor) -> bool:
    return not _has(tensor, lambda piece: ~piece.isfinite())


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in a dtype that has every operator, which 8-bit floats don't."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _has(tensor: torch.Tensor, test: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    return any(test(_widened(piece)).any() for (piece,) in pieces.of(tensor))


def _problem(actual: torch.Tensor, expected: torch.Tensor, noise: Distance) -> str | None:
    got, wanted = (f"{t.dtype} {list(t.shape)}" for t in (actual, expected))
    if got != wanted:
        return f"it is {got}, not {wanted}"
    if all(torch.equal(*pair) for pair in _pairs(actual, expected)):
        return None
    is_whole = not (expected.is_floating_point() or expected.is_complex())
    if is_whole and not noise.overall:
        return "its integers differ"
    if not _has(expected, torch.isfinite):
        return "the eager output is all NaN or infinite, so there is nothing to compare with"
    if not all(torch.equal(a.isfinite(), b.isfinite()) for a, b in _pairs(actual, expected)):
        return "they have NaN or infinite values in different places"
    last_rounding = 0 if is_whole else torch.finfo(expected.dtype).eps / 2
    error = distance(actual, expected)
    for found, own, factor, name in zip(
        error, noise, _ALLOWED, ("", "worst element's "), strict=True
    ):
        if found > factor * max(own, last_rounding):
            return f"the {name}relative error is {found:.2g}, where rounding explains {own:.2g}"
    return None


def _pairs(
    actual: torch.Tensor, expected: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for piece, reference in pieces.of(actual, expected):
        yield _widened(piece), _widened(reference.to(piece.device))
