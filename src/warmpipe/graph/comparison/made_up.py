"""Makes up weights, inputs and numbers for which every operator of a model affects the output.

A real call can hide a fault. At its first step a denoiser nearly returns its input, a new
ControlNet has layers of zeros, and a scale may be 0. The graph will later serve other values.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.comparison import pieces
from warmpipe.graph.results.interface import Tensors
from warmpipe.graph.torch_compat import internals
from warmpipe.keys import conditions
from warmpipe.keys.conditions import Expression

_SPACING = 64  # Elements between the starts of two weights. It keeps each one aligned.
_LARGE_BYTES, _LARGE_SHARE = 8 << 20, 1 / 100
_TINY = 1 / 32
_GLANCE = 64  # Elements. Nearly every tensor differs within these, so the rest is not read.
_TIMESTEP = 90  # The sine of a larger timestep is mostly rounding noise.


class Uniform(NamedTuple):
    """A uniform distribution between two bounds."""

    low: float
    high: float

    def times(self, factor: float) -> "Uniform":
        return Uniform(self.low * factor, self.high * factor)

    def draw(self, count: int, generator: torch.Generator) -> torch.Tensor:
        values = torch.empty(count, dtype=torch.float32, device="cpu")
        return values.uniform_(self.low, self.high, generator=generator)


# Small biases leave more of the output to the deep layers. With biases of 0.5, a fault in DDPM's
# UNet moved its output three quarters as far, measured against its noise.
_POSITIVE, _SMALL, _UNIT = Uniform(0.5, 1.5), Uniform(-0.1, 0.1), Uniform(-1.7, 1.7)

_Pool = tuple[Uniform, torch.dtype, torch.device]


class _View(NamedTuple):
    pool: _Pool
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class MadeUpWeights:
    """Random weights that take little memory: overlapping views of a few pools on the CPU."""

    def __init__(self, call: Call, gain: float, size: float = 1) -> None:
        large = max(_LARGE_BYTES, _LARGE_SHARE * sum(weight.nbytes for weight in call.weights))
        lengths: dict[_Pool, int] = {}
        self._views: dict[int, _View] = {}
        for index, weight in enumerate(call.weights):
            if index in call.fingerprint.in_packed_weights or not _is_real_valued(weight):
                continue
            # A buffer may be a table or a mask, and a copy of a large weight may not fit.
            is_replaceable = type(weight) is torch.nn.Parameter and weight.nbytes <= large
            if is_replaceable or _is_constant(weight):
                pool = _distribution_for(weight, gain, size), weight.dtype, weight.device
                view = _View(pool, weight.shape, weight.stride(), len(self._views) * _SPACING)
                self._views[index] = view
                lengths[pool] = max(lengths.get(pool, 0), view.offset + internals.extent(weight))
        generator = _generator(1)
        self._pools = {
            pool: pool[0].draw(length, generator).to(pool[1]) for pool, length in lengths.items()
        }
        self.bytes = sum(pool.nbytes for pool in self._pools.values())

    def among(self, real: Tensors) -> Tensors:
        """Returns the list of real weights, with each made-up weight in place of its original."""
        pools = {pool: values.to(pool[2]) for pool, values in self._pools.items()}
        made = {index: pools[at.pool].as_strided(*at[1:]) for index, at in self._views.items()}
        return [made.get(index, weight) for index, weight in enumerate(real)]


class Values(NamedTuple):
    """The made-up values of one run, kept on the CPU. Whatever is missing keeps its real value."""

    weights: MadeUpWeights | None = None
    tensors: Mapping[str, torch.Tensor] = {}
    numbers: Mapping[str, float] = {}


NONE = Values()
"""The values of the real call."""


def choices(
    call: Call, tensors: Mapping[str, torch.Tensor], needed: Sequence[Expression]
) -> Iterator[Values]:
    """Yields values to try, best first. A model may overflow on some, or reject made-up inputs."""
    timesteps = call.fingerprint.conventions.timestep_arguments
    generator = _generator(2)
    kept = {name for name in pieces.too_large(tensors) if not _is_flat(tensors[name])}
    inputs = {
        name: _timestep(tensor, generator) if name in timesteps else _input(tensor, generator)
        for name, tensor in tensors.items()
        if tensor.numel() and name not in kept and (name in timesteps or _is_data(name, tensor))
    }
    data = {name: tensor for name, tensor in inputs.items() if name not in timesteps}
    numbers = _numbers(call, needed)
    yield Values(MadeUpWeights(call, 1), inputs, numbers)
    smaller = MadeUpWeights(call, 0.5)
    yield Values(smaller, inputs, numbers)
    yield Values(smaller, data)
    yield Values(smaller, {name: inputs[name] for name in inputs.keys() - data.keys()}, numbers)
    yield Values(smaller)
    yield Values(None, inputs, numbers)


def scaled_down(call: Call, values: Values) -> Values:
    """Returns values so small that a norm's epsilon affects the result."""
    timesteps = call.fingerprint.conventions.timestep_arguments
    tensors = {name: t if name in timesteps else t * _TINY for name, t in values.tensors.items()}
    return Values(MadeUpWeights(call, 1, _TINY), tensors, values.numbers)


def may_hide_faults(
    call: Call, tensors: Mapping[str, torch.Tensor], outputs: Sequence[torch.Tensor]
) -> bool:
    """Whether a real call shows a sign that some of the model does not affect its outputs."""
    timesteps = call.fingerprint.conventions.timestep_arguments
    data = [t for name, t in tensors.items() if name not in timesteps and _is_data(name, t)]
    matrices = [w for w in call.weights if type(w) is torch.nn.Parameter and w.dim() > 1]
    return (
        0 in call.steady_numbers
        or any(_is_flat(tensor) for tensor in (*data, *matrices, *outputs))
        or any(_is_nearly(given, output) for given in data for output in outputs)
    )


def _is_flat(tensor: torch.Tensor) -> bool:
    start = next(pieces.of(tensor, most=_GLANCE))[0]
    has_several = _is_real_valued(tensor) and tensor.numel() > 1
    return has_several and _is_constant(start) and _is_constant(tensor)


def _is_nearly(given: torch.Tensor, output: torch.Tensor) -> bool:
    """Whether the output is a multiple of the input, in about half of its digits."""
    if given.shape != output.shape or not output.is_floating_point():
        return False
    first, second = (piece.cpu().double().flatten() for piece in next(pieces.of(given, output)))
    cosine = float(torch.cosine_similarity(first, second, 0))
    return 1 - cosine**2 < 4 * torch.finfo(output.dtype).eps


def is_exact(call: Call) -> bool:
    """Whether the model computes in full float32 or better."""
    key = call.request.key
    is_rounded = {"autocast", "matmul precision"} & key.call.switches.keys()
    is_wide = key.module.dtype in ("float32", "float64")
    return is_wide and not (is_rounded or call.fingerprint.activation_dtypes)


def _numbers(call: Call, needed: Sequence[Expression]) -> dict[str, float]:
    """Gives each run-time number another value, if the graph's conditions allow one."""
    numbers, draw = dict(call.request.numbers), random.Random(0).uniform
    variables = call.request.variables
    for name, given in sorted(numbers.items()):
        own = [each for each in needed if name in conditions.variables(each)]
        is_timestep = name in call.fingerprint.conventions.timestep_arguments
        usual = _TIMESTEP if is_timestep and (type(given) is int or given > 1) else draw(0.6, 0.9)
        for value in map(type(given), (usual, -usual, given * 0.75, given * 1.25)):
            values = {**variables, **numbers, name: value}
            if all(conditions.holds(condition, values) for condition in own):
                numbers[name] = value
                break
    return numbers


def _timestep(given: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Makes up a timestep near 90, or near 0.09 if the schedule runs from 0 to 1."""
    values = Uniform(0.8, 1.2).draw(given.numel(), generator).view(given.shape) * _TIMESTEP
    is_fraction = given.is_floating_point() and bool(given.max() <= 1)
    return (values / 1000 if is_fraction else values.round()).to(given.dtype)


def _input(given: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    uniform = _POSITIVE if given.dim() < 2 and bool(given.float().min() >= 0) else _UNIT
    return uniform.draw(given.numel(), generator).view(given.shape).to(given.dtype)


def _is_data(name: str, tensor: torch.Tensor) -> bool:
    """Whether an input holds ordinary data, rather than a mask or a table of positions."""
    if not _is_real_valued(tensor) or "mask" in name.lower():
        return False
    start = next(pieces.of(tensor))[0].float()
    return _is_constant(tensor) or not torch.equal(start, start.round())


def _is_real_valued(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > 0


def _is_constant(tensor: torch.Tensor) -> bool:
    first = tensor[(0,) * tensor.dim()].float()
    return all((piece.float() == first).all() for (piece,) in pieces.of(tensor))


def _distribution_for(weight: torch.Tensor, gain: float, size: float) -> Uniform:
    """Chooses the distribution of a made-up weight.

    A matrix gets values that keep the magnitude of what it multiplies. A vector that is positive,
    such as a norm's gain or a variance, stays positive.
    """
    if sum(length > 1 for length in weight.shape) > 1:
        bound = gain * math.sqrt(3 * len(weight) / weight.numel())
        bound = 2 ** (round(2 * math.log2(bound)) / 2)  # Rounded, so that weights share pools.
        return Uniform(-bound, bound)
    return (_POSITIVE if weight.float().min() > 0 else _SMALL).times(size)


def _generator(seed: int) -> torch.Generator:
    return torch.Generator("cpu").manual_seed(seed)
