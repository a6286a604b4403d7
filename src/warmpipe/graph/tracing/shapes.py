"""The assumptions that a trace makes about dynamic sizes, as conditions.

A compiled library enforces none of them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from warmpipe.graph.faults import ModelFault
from warmpipe.keys.conditions import Expression
from warmpipe.keys.key import size_variable

# By the name of the sympy class.
_OPERATORS = {
    **{"Add": "+", "Mul": "*", "And": "and", "Or": "or", "Not": "not", "Max": "max", "Min": "min"},
    **{"Equality": "==", "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<="},
    **{"StrictGreaterThan": ">", "GreaterThan": ">=", "ToFloat": "float", "TruncToInt": "trunc"},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "//"),
    **dict.fromkeys(("Mod", "PythonMod"), "%"),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), "**"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "/"),
    **dict.fromkeys(("floor", "FloorToInt"), "floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "ceil"),
}


def user_inputs(program: torch.export.ExportedProgram) -> list[torch.Tensor]:
    """The fake tensors that stand for a program's inputs."""
    fakes = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    return [fakes[name] for name in program.graph_signature.user_inputs]


def sized_by_data(program: torch.export.ExportedProgram) -> set[int]:
    """The places of the outputs whose layout depends on a tensor's values."""
    outputs: Any = program.graph.output_node().args[0]
    return {i for i, node in enumerate(outputs) if free_unbacked_symbols(node.meta["val"])}


def static_shape(tensor: torch.Tensor) -> list[int | None]:
    sizes: list[Any] = list(tensor.shape)
    exprs = [size if isinstance(size, int) else size.node.expr for size in sizes]
    return [int(expr) if isinstance(expr, int) or expr.is_number else None for expr in exprs]


def size_conditions(tensors: Mapping[str, Any]) -> list[Expression]:
    """What the shape environment of these fake inputs has assumed so far."""
    # A shared size is named after the first of these, which is the sample where there is one.
    ordered = sorted(tensors, key=lambda name: (-tensors[name].dim(), len(name), name))
    sizes: dict[str, Any] = {
        size_variable(name, axis): size.node
        for name in ordered
        for axis, size in enumerate(tensors[name].shape)
        if isinstance(size, torch.SymInt)
    }
    if not sizes:
        return []
    environment = next(iter(sizes.values())).shape_env
    names: dict[Any, str] = {}
    for variable, size in sizes.items():
        if size.expr.is_Symbol:
            names.setdefault(size.expr, variable)

    found: list[Expression] = [
        ["==", variable, _translate(size.expr, names)]
        for variable, size in sizes.items()
        if names.get(size.expr) != variable
    ]
    for symbol, variable in names.items():
        found += _range(variable, environment.var_to_range[symbol])
    asserted = (item for items in environment.deferred_runtime_asserts.values() for item in items)
    for guard in (*environment.guards, *asserted):
        expr = environment.replace(guard.expr)
        if expr.free_symbols and not _depends_on_data(expr, environment):
            found.append(_translate(expr, names))
    return found


def _depends_on_data(expr: Any, environment: Any) -> bool:
    """The library checks these itself, since only it knows the values."""
    return any(environment.is_unbacked_symint(symbol) for symbol in expr.free_symbols)


def _range(variable: str, bounds: Any) -> Iterator[Expression]:
    yield [">=", variable, max(1, int(bounds.lower))]
    if bounds.upper.is_Integer:
        yield ["<=", variable, int(bounds.upper)]


def _translate(expr: Any, names: Mapping[Any, str]) -> Expression:
    if expr in names:
        return names[expr]
    if expr.is_Integer:
        return int(expr)
    if expr.is_Rational:
        return ["/", int(expr.p), int(expr.q)]
    if expr.is_Float:
        return float(expr)
    operator = _OPERATORS.get(type(expr).__name__)
    if operator is None:
        raise ModelFault(f"its shapes must meet {expr}, which can't be stored")
    return [operator, *(_translate(part, names) for part in expr.args)]
