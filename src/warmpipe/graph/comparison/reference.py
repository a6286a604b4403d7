"""Eager code's outputs for one set of values, and how far from them a graph may be.

Further runs are spent only on doubt. A graph that is plainly close passes at once. Otherwise eager
code's own noise is measured. Before a refusal, a run in a wider dtype shows which side is inexact.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch

from warmpipe.graph.comparison import agreement, made_up, pieces, rounding
from warmpipe.graph.comparison.agreement import Distance
from warmpipe.graph.comparison.variations import Compute, Variations, as_usual
from warmpipe.graph.errors import BadCall, Disagreement, OutOfMemory
from warmpipe.graph.results import outputs
from warmpipe.graph.results.interface import Tensors
from warmpipe.system import capacity
from warmpipe.system.lazy import lazy

# With few operators or few output elements the noise varies a lot, so it is measured repeatedly.
_MOST_RUNS, _ENOUGH_OPERATIONS, _ENOUGH_ELEMENTS = 8, 300, 64
_MOSTLY_NOISE = 0.05
_SHARE_OF_MEMORY = 0.8

Run = Callable[[Mapping[str, torch.Tensor], Mapping[str, float], Tensors], Tensors]
"""Runs a graph on tensors, numbers and weights."""


class Reference:
    """The outputs that a graph must match. They are kept on the CPU, to save GPU memory.

    The real call's outputs are compared whole. With made-up values, a sample of large ones is.
    """

    def __init__(self, variations: Variations, values: made_up.Values, output: object) -> None:
        self._variations, self.values = variations, values
        self.output, expected = outputs.flatten(output)
        size = 0 if values is made_up.NONE else sum(tensor.nbytes for tensor in expected)
        self._step = size // pieces.MOST_COPIED_BYTES | 1  # Odd, as a kernel's blocks never are.
        self.expected = _on_cpu(self._sample(expected))
        self.is_mostly_noise = False
        """Whether a graph has needed so much allowance that its agreement shows little."""
        self._noisy: list[Tensors] = []
        self._seeds, self._operations = [*range(_MOST_RUNS)], 0

    def check(self, run: Run, sources: list[int], *, keeps_evidence: bool) -> Tensors:
        """Runs a graph on these values, and returns its results if they agree with eager code.

        `sources` says which result is which output.
        """
        tensors, numbers, weights = self._variations.inputs(self.values)
        results = run(tensors, numbers, weights)
        if max(sources, default=-1) >= len(results):
            raise Disagreement(f"the graph gave only {len(results)} outputs")
        chosen = [results[index] for index in sources]
        self.require_agreement(chosen, tensors if keeps_evidence else None)
        return results

    def require_agreement(
        self, results: Tensors, evidence: Mapping[str, torch.Tensor] | None
    ) -> None:
        """Raises `Disagreement`. With `evidence`, it first saves those inputs and both outputs."""
        results, noise = self._sample(results), [Distance()] * len(self.expected)
        if self.values.weights:
            noise = [*map(agreement.noise_of_made_up, self.expected)]
        problem, runs = agreement.problem(results, self.expected, noise), self._noisy_runs()
        while problem and (noisy := next(runs, None)):
            noise = _with_noise_of(noisy, noise, self.expected, results)
            self.is_mostly_noise = any(each.overall > _MOSTLY_NOISE for each in noise)
            problem = agreement.problem(results, self.expected, noise)
        if problem and not self._is_eager_code_inexact(results, noise):
            values = "" if self.values is made_up.NONE else " on made-up values"
            raise agreement.disagreement(problem, values, results, self.expected, evidence)

    def _noisy_runs(self) -> Iterator[Tensors]:
        """Yields the outputs of runs with random rounding errors. Each is made only once."""
        yield from [*self._noisy]
        is_small = any(0 < tensor.numel() < _ENOUGH_ELEMENTS for tensor in self.expected)
        while self._seeds and (is_small or self._operations < _ENOUGH_OPERATIONS):
            noise = rounding.RoundingNoise(self._variations.call, self._seeds.pop())
            found = self._run(noise)
            self._operations += noise.operations
            if found:
                self._noisy.append(found)
                yield found

    def _is_eager_code_inexact(self, results: Tensors, noise: list[Distance]) -> bool:
        """Whether the graph is about as near to a wider run as eager code is, or nearer."""
        if (exact := self._wider_run) is None:
            return False
        # Only a shadow that repeats the real run can speak for it.
        if self._plain_run is None or agreement.problem(self._plain_run, self.expected, noise):
            return False
        errors = map(agreement.distance, self.expected, exact)
        return not agreement.problem(results, exact, [*map(_larger, errors, noise)])

    @lazy
    def _wider_run(self) -> Tensors | None:
        return self._run(rounding.widened)

    @lazy
    def _plain_run(self) -> Tensors | None:
        return self._run(as_usual) if self.values is made_up.NONE else self.expected

    def _run(self, compute: Compute) -> Tensors | None:
        self._variations.require_same_settings()
        with contextlib.suppress(BadCall):
            found = outputs.flatten(self._variations.run(self.values, compute))[1]
            if len(found) == len(self.expected):
                return _on_cpu(self._sample(found))
        return None

    def _sample(self, tensors: Tensors) -> Tensors:
        return [pieces.every(self._step, tensor) for tensor in tensors]


def _with_noise_of(
    noisy: Tensors, earlier: list[Distance], expected: Tensors, results: Tensors
) -> list[Distance]:
    """How far rounding errors have moved each output, in this run or an earlier one.

    A shadow that is at fault is far from the real module, and near the graph. That is no noise.
    """
    sides = (map(agreement.distance, noisy, side) for side in (expected, results))
    return [*map(_larger, map(min, *sides), earlier)]


def _larger(first: Distance, second: Distance) -> Distance:
    return Distance(*map(max, first, second))


def _on_cpu(tensors: Tensors) -> Tensors:
    """Raises `OutOfMemory` if the copies would not fit, since Linux would end the process."""
    size = sum(tensor.nbytes for tensor in tensors)
    if size > pieces.MOST_COPIED_BYTES and 0 < capacity.free_memory() * _SHARE_OF_MEMORY < size:
        raise OutOfMemory.of("keeping eager code's outputs on the host")
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]
