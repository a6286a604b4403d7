"""Reads the text of a kernel's Triton IR."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_LOCATION = re.compile(r' loc\((?:"[^"]*"|[^()"]|\((?:"[^"]*"|[^()"]|\([^()]*\))*\))*\)')
_VALUE = re.compile(r"%[\w$.-]+(?:#\d+)?")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*)|(?<![\w%.@]))(!tt\.ptr<\w+>|f8E\w+|(?:bf|[fi])\d+\b)")
_STATEMENT = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')


class Type(NamedTuple):
    shape: tuple[int, ...]
    element: str


class Parameter(NamedTuple):
    element: str
    divisor: int
    """The compiler may assume that the value is a multiple of this."""


@dataclass
class Region:
    arguments: list[str]
    operations: list["Operation"] = field(default_factory=list)


@dataclass
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    text: str
    """All that follows the name."""
    types: list[Type]
    regions: list[Region] = field(default_factory=list)


def parse(text: str) -> Operation:
    """The module's one function."""
    open_operations = [_operation("file")]
    open_operations[0].regions.append(Region([]))
    for line in map(str.strip, _LOCATION.sub("", text).splitlines()):
        parent = open_operations[-1]
        if line.startswith("^"):
            parent.regions[-1].arguments = _VALUE.findall(line)
        elif line.startswith("}") and line.endswith("{"):
            parent.regions.append(Region([]))
        elif line.startswith("}"):
            open_operations.pop()
        elif line and not line.startswith("#"):
            operation = _operation(line)
            parent.regions[-1].operations.append(operation)
            if line.endswith("{"):
                operation.regions.append(Region(_take_arguments(operation)))
                open_operations.append(operation)
    (module,) = open_operations[0].regions[0].operations
    (function,) = module.regions[0].operations
    return function


def parameters(function: Operation) -> list[Parameter]:
    declared = function.text.split("%")[1:]
    divisors = (re.search(r"tt\.divisibility = (\d+)", each) for each in declared)
    return [
        Parameter(_types(each)[0].element, int(divisor[1]) if divisor else 1)
        for each, divisor in zip(declared, divisors, strict=True)
    ]


def _operation(line: str) -> Operation:
    defined, name, text = _STATEMENT.fullmatch(line).groups("")
    results = _VALUE.findall(defined)
    if count := defined.partition(":")[2]:
        results = [f"{results[0]}#{index}" for index in range(int(count))]
    return Operation(name, results, _VALUE.findall(text), text, _types(text))


def _take_arguments(operation: Operation) -> list[str]:
    """A function and a loop name their region's arguments among their operands."""
    is_function = operation.name == "tt.func"
    names = operation.operands if is_function else re.findall(r"(%\S+) = ", operation.text)
    operation.operands = [name for name in operation.operands if name not in names]
    return names


def _types(text: str) -> list[Type]:
    return [
        Type(tuple(map(int, sizes.split("x")[:-1])), element)
        for sizes, element in _TYPE.findall(text)
    ]
