"""Conditions under which a graph holds, kept as data.

An expression is a number, a variable's name (`"sample.shape[2]"`, `"conditioning_scale"`),
or a list: an operator's name and its operands.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

Expression = Any

CODE, VALUE, ENVIRONMENT = "code of ", "value of ", "environment variable "
"""Prefixes of the variables that hold a digest of something a call read outside its module."""

PEFT_FLAG = ":USE_PEFT_BACKEND"
"""Ends the reading of the flag that diffusers sets if peft and transformers are both installed."""

WORLD_SIZE = "world size"
"""The variable that holds the number of ranks. Every graph that works among ranks names it."""

MAX_DEPTH = 100
"""How deeply a condition may nest. The functions here recurse, and must fit Python's stack."""

_INFIX: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": math.pow,  # Floats only: an integer power could take any time and memory.
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda left, right: left and right,
    "or": lambda left, right: left or right,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "not": operator.not_,
    "min": min,
    "max": max,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "float": float,
}


def too_deep(expressions: Iterable[Expression]) -> bool:
    """Whether any expression is nested more than `MAX_DEPTH` deep. Accepts any JSON."""
    level = expressions
    for _ in range(MAX_DEPTH + 1):
        nested = [each for each in level if isinstance(each, list | dict)]
        if not nested:
            return False
        level = [
            part for each in nested for part in (each.values() if isinstance(each, dict) else each)
        ]
    return True


def evaluate(expression: Expression, values: Mapping[str, float]) -> Any:
    if isinstance(expression, str):
        return values[expression]
    if isinstance(expression, int | float):
        return expression
    name, *operands = expression
    results = [evaluate(operand, values) for operand in operands]
    return reduce(_INFIX[name], results) if name in _INFIX else _FUNCTIONS[name](*results)


def holds(condition: Expression, values: Mapping[str, float]) -> bool:
    """Whether the condition is true. A condition that can't be evaluated counts as false."""
    try:
        return evaluate(condition, values) is True
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        return False


def variables(expression: Expression) -> list[str]:
    if isinstance(expression, str):
        return [expression]
    if not isinstance(expression, list):
        return []
    return list(dict.fromkeys(name for part in expression[1:] for name in variables(part)))


def all_variables(conditions: Iterable[Expression]) -> list[str]:
    return [name for condition in conditions for name in variables(condition)]


def package_read(variable: str) -> str | None:
    """The package whose code or value a variable stands for, if it is such a reading."""
    found = re.match(f"(?:{CODE}|{VALUE})([^.:]*)", variable)
    return found[1] if found else None


def is_reading(condition: Expression) -> bool:
    return any(name.startswith((CODE, VALUE, ENVIRONMENT)) for name in variables(condition))


def render(expression: Expression, *, nested: bool = False) -> str:
    if not isinstance(expression, list) or not expression:
        return str(expression)
    name, *operands = expression
    if str(name) not in _INFIX:
        return f"{name}({', '.join(map(render, operands))})"
    joined = f" {name} ".join(render(operand, nested=True) for operand in operands)
    return f"({joined})" if nested else joined
