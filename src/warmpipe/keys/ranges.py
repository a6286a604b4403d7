"""The ranges of sizes that a user needs of one graph, and whether a key covers them."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from warmpipe.errors import Difference, UsageError
from warmpipe.keys import conditions
from warmpipe.keys.explain import quoted, suggestion
from warmpipe.keys.key import CallKey, size_variable
from warmpipe.keys.matching import broken_conditions

Dynamic = bool | Mapping[str, Sequence[int]]
"""What users pass as `dynamic`."""

Needed = Mapping[str, Sequence[int]]
"""The values, in ascending order, that a graph must accept for each named size of a call."""

NAMES = ("batch", "height", "width", "frames", "text")
AXIS = re.compile(r"(?P<tensor>\S{1,200})\.shape\[(?:0|[1-9][0-9]?)\]")
MAX_RANGES, MAX_SIZE = 8, 1_000_000

_MAX_POINTS, _MAX_VALUES = 2048, 128
_EXAMPLE = '{"batch": (1, 4), "height": (512, 1024, 64)}'


def parse_dynamic(value: object) -> bool | dict[str, range]:
    """Checks `dynamic`: a flag, or names with `(lowest, highest)` or `(lowest, highest, step)`."""
    if value is None or isinstance(value, int):
        return bool(value)
    if not isinstance(value, Mapping) or not 0 < len(value) <= MAX_RANGES:
        raise UsageError(
            f"dynamic is {quoted(value)}. Give true, false, or 1 to {MAX_RANGES} ranges, "
            f"such as {_EXAMPLE}."
        )
    return {_name(name): _range(name, bounds) for name, bounds in value.items()}


def _name(name: object) -> str:
    if isinstance(name, str) and (name in NAMES or AXIS.fullmatch(name)):
        return name
    choices = f"Choose from {', '.join(NAMES)}, or name an axis, as in unet.sample.shape[2]."
    hint = suggestion(str(name), NAMES) or choices
    raise UsageError(f"dynamic has no size {quoted(name)}. {hint}")


def _range(name: str, bounds: object) -> range:
    given = (bounds[0], bounds[-1], bounds.step) if isinstance(bounds, range) and bounds else bounds
    if not isinstance(given, tuple | list) or [*map(type, given)] not in ([int] * 2, [int] * 3):
        fix = "Give whole numbers: (lowest, highest) or (lowest, highest, step)"
    else:
        lowest, highest, step = (*given, 1)[:3]
        if not 1 <= lowest <= highest <= MAX_SIZE:
            fix = f"Give the lowest size first, and keep both from 1 to {MAX_SIZE}"
        elif step < 1 or (highest - lowest) % step:
            fix = "Give a positive step that leads from the lowest size to the highest"
        else:
            return range(lowest, highest + 1, step)
    raise UsageError(f"the range of {name} in dynamic is {quoted(bounds)}. {fix}.")


def sample(values: Sequence[int]) -> Sequence[int]:
    """The values to check: all of them if there are few, or else a run from each end."""
    half = _MAX_VALUES // 2
    return values if len(values) <= _MAX_VALUES else [*values[:half], *values[-half:]]


def gaps(key: CallKey, served: Mapping[str, float], needed: Needed) -> list[Difference]:
    """Lists the first condition that rules out some of the needed sizes, if there is one.

    `served` holds the variables of a call that the graph serves. Sizes that are not in `needed`
    keep their values from that call, unless a condition ties them to a needed size.
    """
    if not needed:
        return []
    sizes = _Sizes(key, served, needed)
    for point in _points(needed):
        for broken in broken_conditions(sizes.conditions, sizes.at(point)):
            return [broken]
    return []


def _points(needed: Needed) -> Iterator[dict[str, int]]:
    """Every combination of sizes. If there are too many, the corners and some edges of the grid."""
    axes = {name: sample(values) for name, values in needed.items()}
    is_small = math.prod(map(len, axes.values())) <= _MAX_POINTS
    grid = (values if is_small else (values[0], values[-1]) for values in axes.values())
    for point in itertools.product(*grid):
        yield dict(zip(axes, point, strict=True))
    for end, name in itertools.product((0, -1), () if is_small else axes):
        corner = {other: values[end] for other, values in axes.items()}
        yield from (corner | {name: value} for value in axes[name])


class _Sizes:
    """Works out all the sizes of a call from values for the needed ones."""

    def __init__(self, key: CallKey, served: Mapping[str, float], needed: Needed) -> None:
        self._served = served
        shapes = {
            size_variable(name, axis): size
            for name, tensor in key.tensors.items()
            for axis, size in enumerate(tensor.shape)
        }
        fixed = [["==", name, shapes[name]] for name in needed if shapes[name] is not None]
        self.conditions = [*fixed, *key.conditions]
        self._equations = [c for c in key.conditions if c[0] == "=="]
        others = {name for name, size in shapes.items() if size is None} - needed.keys()
        self._tied = {
            c[1]: c[2] for c in self._equations if isinstance(c[1], str) and c[1] in others
        }
        # The axes of one tensor are independent, so only other tensors follow the needed sizes.
        tensors = {name.rpartition(".")[0] for name in needed}
        self._following = {
            n for n in others - self._tied.keys() if n.rpartition(".")[0] not in tensors
        }

    def at(self, point: Mapping[str, int]) -> dict[str, float]:
        # A size that equals a needed one may have to stay equal, as Flux's `img_ids` does.
        served = self._served
        twins = {n: point[m] for n in self._following for m in point if served[n] == served[m]}
        values = self._completed({**served, **point, **twins})
        if all(conditions.holds(condition, values) for condition in self.conditions):
            return values
        values = self._completed({**served, **point})
        for equation in self._equations:
            if not conditions.holds(equation, values):
                guesses = self._guesses(conditions.variables(equation), values)
                values = next((v for v in guesses if conditions.holds(equation, v)), values)
        return values

    def _guesses(self, names: list[str], values: dict[str, float]) -> Iterator[dict[str, float]]:
        """Candidates in which one size keeps its ratio to another, or its difference from it."""
        served = self._served
        for follower, leader in itertools.permutations(names, 2):
            if follower in self._following and served.get(leader):
                scaled = served[follower] * values[leader] // served[leader]
                for size in (scaled, served[follower] + values[leader] - served[leader]):
                    yield self._completed(values | {follower: size})

    def _completed(self, values: dict[str, float]) -> dict[str, float]:
        for name, expression in self._tied.items():
            with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError):
                values[name] = conditions.evaluate(expression, values)
        return values
