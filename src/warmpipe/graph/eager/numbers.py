"""Lets Python numbers be inputs of a graph, where tracing would bake in their values.

A `RuntimeNumber` stands in for such a number while the model's code runs. `x * scale` is computed
in the graph. `scale > 0` becomes a condition of the graph. Any other use, such as `int(scale)`,
pins the number: it adds a condition like `scale == 0.5`. So no use goes unnoticed.
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from warmpipe.graph.errors import Unsupported
from warmpipe.graph.torch_compat import internals
from warmpipe.keys import conditions
from warmpipe.keys.conditions import Expression

_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "radd", "rsub", "rmul", "rdiv", "rtruediv"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_NEGATED = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


class NumberTable(Mapping[str, Any]):
    """Maps each number of a trace to its element of one input tensor, and collects conditions."""

    def __init__(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                raise Unsupported(f"{name} is {value}")
        self.concrete = dict(sorted(values.items()))
        self.vector: torch.Tensor | None = None
        self.device: torch.device | None = None
        self.skips_scaling_by_one: Callable[[FrameType], bool] = lambda frame: False
        self._positions = {name: index for index, name in enumerate(self.concrete)}
        self._computed: dict[str, Callable[[], torch.Tensor]] = {}
        self._conditions: dict[str, Expression] = {}

    def __getitem__(self, name: str) -> torch.Tensor:
        if name in self._computed:
            return self._computed[name]()
        assert self.vector is not None
        return self.vector[self._positions[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    @property
    def conditions(self) -> list[Expression]:
        return list(self._conditions.values())

    def example(self, device: torch.device) -> torch.Tensor:
        return torch.zeros(len(self), dtype=torch.float64, device=device)

    def add(self, name: str, value: float, compute: Callable[[], torch.Tensor]) -> "RuntimeNumber":
        """Adds a number that is no input, because the graph itself can find it out."""
        self.concrete[name], self._computed[name] = value, compute
        return RuntimeNumber(self, name)

    def assume(self, condition: Expression) -> None:
        if conditions.too_deep([condition]):
            self.pin(condition)
        else:
            self._conditions[repr(condition)] = condition

    def pin(self, expression: Expression) -> Any:
        """Evaluates the expression, and limits the graph to its numbers' present values."""
        for name in conditions.variables(expression):
            self.assume(["==", name, self.concrete[name]])
        return conditions.evaluate(expression, self.concrete)


def _is_plain(value: object) -> bool:
    return type(value) in (int, float) and math.isfinite(value)  # type: ignore[arg-type]


def _arithmetic(symbol: str, method: str, *, reflected: bool = False) -> Callable[..., Any]:
    def operate(self: "RuntimeNumber", other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented  # The tensor's method takes over, and reaches `apply`.
        if type(other) is not RuntimeNumber and not _is_plain(other):
            return _pinning(method)(self, other)
        operands = [self.expression, getattr(other, "expression", other)]
        return RuntimeNumber(self.table, [symbol, *(operands[::-1] if reflected else operands)])

    return operate


def _comparison(symbol: str, method: str) -> Callable[..., Any]:
    def compare(self: "RuntimeNumber", other: Any) -> Any:
        if type(other) is not RuntimeNumber and not _is_plain(other):
            return _pinning(method)(self, other)
        is_one = symbol == "==" and _is_plain(other) and other == 1
        if is_one and self.table.skips_scaling_by_one(sys._getframe(1)):
            return False  # Do the multiplication anyway, so that one graph serves any factor.
        operands = [self.expression, getattr(other, "expression", other)]
        result = conditions.evaluate([symbol, *operands], self.table.concrete)
        self.table.assume([symbol if result else _NEGATED[symbol], *operands])
        return result

    return compare


def _pinning(method: str) -> Callable[..., Any]:
    def use(self: "RuntimeNumber", *args: Any) -> Any:
        return getattr(pinned(self), method)(*map(pinned, args))

    return use


class RuntimeNumber:
    """A number's stand-in. It is not a `float` subclass, which C code could read unnoticed."""

    __slots__ = ("expression", "table")

    def __init__(self, table: NumberTable, expression: Expression) -> None:
        self.table = table
        self.expression = expression
        conditions.evaluate(expression, table.concrete)  # Raises where Python would.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(number, float)` true."""
        return type(conditions.evaluate(self.expression, self.table.concrete))

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.__class__, name):
            raise AttributeError(name)
        return getattr(pinned(self), name)

    def __bool__(self) -> bool:
        return bool(self.__ne__(0))

    def __mod__(self, other: Any) -> Any:
        """Whole numbers stay inputs, as in the `(rank + 1) % size` of a ring."""
        if isinstance(self, int) and type(other) is int:
            return RuntimeNumber(self.table, ["%", self.expression, other])
        return _pinning("__mod__")(self, other)

    def __neg__(self) -> "RuntimeNumber":
        return RuntimeNumber(self.table, ["*", self.expression, -1])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply(func, args, kwargs or {})

    def without_undone_scale(self) -> Expression:
        """Returns the expression, with `x * s / s` as `x`: that is how code undoes a scaling."""
        match self.expression:
            case ["/", ["*", original, factor], divisor] if factor == divisor:
                return original
        return self.expression

    def tensor(self) -> torch.Tensor:
        result: torch.Tensor = conditions.evaluate(self.expression, self.table)
        return result


for _name, _symbol in {"add": "+", "sub": "-", "mul": "*", "truediv": "/"}.items():
    setattr(RuntimeNumber, f"__{_name}__", _arithmetic(_symbol, f"__{_name}__"))
    setattr(RuntimeNumber, f"__r{_name}__", _arithmetic(_symbol, f"__r{_name}__", reflected=True))
for _name, _symbol in _COMPARISONS.items():
    setattr(RuntimeNumber, f"__{_name}__", _comparison(_symbol, f"__{_name}__"))
for _name in (
    *("float", "int", "index", "hash", "repr", "str", "format", "abs", "pos", "round", "trunc"),
    *("floor", "ceil", "pow", "rpow", "rmod", "floordiv", "rfloordiv", "divmod", "rdivmod"),
):
    setattr(RuntimeNumber, f"__{_name}__", _pinning(f"__{_name}__"))


def pinned(value: Any) -> Any:
    return value.table.pin(value.expression) if type(value) is RuntimeNumber else value


def apply(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a torch function that was given a `RuntimeNumber`."""
    name = getattr(func, "__name__", "").strip("_")
    if name.removeprefix("i") in _ARITHMETIC and len(args) == 2 and not kwargs:
        tensor, number = args if type(args[1]) is RuntimeNumber else args[::-1]
        if (operand := _operand_for(tensor, number)) is not None:
            return func(*(operand if arg is number else arg for arg in args))
    if func in (torch.tensor, torch.as_tensor) and len(args) == 1:
        listed = type(args[0]) in (list, tuple)
        numbers = args[0] if listed else [args[0]]
        if all(type(number) is RuntimeNumber for number in numbers):
            has_floats = any(isinstance(number, float) for number in numbers)
            inferred = torch.get_default_dtype() if has_floats else torch.int64
            stacked = torch.stack([number.tensor() for number in numbers])
            device = kwargs.get("device") or torch.get_default_device()
            return (stacked if listed else stacked[0]).to(device, kwargs.get("dtype") or inferred)
    args, kwargs = internals.map_leaves(pinned, (args, kwargs))
    return func(*args, **kwargs)


def _operand_for(tensor: Any, number: Any) -> torch.Tensor | None:
    """Returns the number as a tensor that promotes like a Python scalar, or `None` if none does."""
    if not isinstance(tensor, torch.Tensor) or type(number) is not RuntimeNumber:
        return None
    if not tensor.is_floating_point() or tensor.device != number.table.device:
        return None
    working_dtype = torch.promote_types(tensor.dtype, torch.float32)
    if tensor.dim() == 0 and tensor.dtype != working_dtype:
        return None
    return number.tensor().to(working_dtype)
