"""Turns what a trace assumed about dynamic sizes into conditions, as no library checks them.

One kind of assumption is dropped. A size of 1 is a special case for strides, so torch assumes that
many sizes are larger. Its code is nearly always right at 1 as well, and a graph is compared with
eager code at each size before it serves that size. But a test in the model's own code is always
kept, such as `if x.shape[0] > 1`.
"""

import math
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from warmpipe.graph.errors import ModelFault
from warmpipe.graph.results.interface import CARRIER
from warmpipe.keys.conditions import Expression
from warmpipe.keys.key import size_variable

# The operator in a condition for each class of sympy expression.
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

_torch_bool = torch.SymBool.__bool__
_asked_by_model: weakref.WeakKeyDictionary[Any, dict[Any, None]] = weakref.WeakKeyDictionary()
"""The model's own tests of sizes, by shape environment.

torch's guards are not enough: it adds none for a test whose answer it has already assumed.
"""


def recording_bool(question: Any) -> bool:
    """Replaces `SymBool.__bool__`, and records each test of a size by code outside torch."""
    answer: bool = _torch_bool(question)  # type: ignore[no-untyped-call]
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    node = question.node
    if getattr(node, "shape_env", None) is not None:
        asked = _asked_by_model.setdefault(node.shape_env, {})
        if str(frame.f_globals.get("__name__")).partition(".")[0] != "torch":
            asked[node.expr if answer else sympy.Not(node.expr)] = None
    return answer


def is_bool_recorded() -> bool:
    """Whether `bool()` of a `SymBool` really reaches `recording_bool`."""
    question, environment = object.__new__(torch.SymBool), _Probe()
    question.node = SimpleNamespace(bool_=lambda: True, expr=sympy.true, shape_env=environment)
    return bool(question) and environment in _asked_by_model


class _Probe:
    """A dummy shape environment."""


def user_inputs(program: torch.export.ExportedProgram) -> list[torch.Tensor]:
    """Returns the fake tensors that stand for a program's inputs."""
    fakes = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    return [fakes[name] for name in program.graph_signature.user_inputs]


class _InPython(PythonReferenceAnalysis):
    @staticmethod
    def trunc_to_int(x: Any, dtype: Any) -> Any:
        return math.trunc(x)


def recomputed(sizes: list[Any], recorder: Any) -> list[Any]:
    """Computes symbolic sizes again from the inputs' sizes, so that the program records how."""
    inputs = (node.meta.get("val") for node in recorder.tracer.graph.find_nodes(op="placeholder"))
    given: Any = (size for each in inputs if torch.is_tensor(each) for size in each.shape)
    known = {size.node.expr: size for size in given if not isinstance(size, int)}

    def recompute(size: Any) -> Any:
        if not isinstance(size, torch.SymInt) or not size.node.expr.free_symbols <= known.keys():
            return size
        return sympy_interp(_InPython, known, size.node.expr)

    return [*map(recompute, sizes)] if any(isinstance(n, torch.SymInt) for n in sizes) else sizes


def assume_quotients_of_one(values: list[Any]) -> bool:
    """Makes each size `a // b` of these tensors 1 if `a == b` now. Returns whether there was one.

    A mask gets such a size from `view(batch, heads, -1, n)`, before torch knows that the mask has
    the sample's batch. torch then refuses to broadcast it.
    """
    sizes: list[Any] = [n for each in values if torch.is_tensor(each) for n in each.shape]
    found = False
    for node in (size.node for size in sizes if isinstance(size, torch.SymInt)):
        if type(node.expr).__name__ == "FloorDiv" and node.hint == 1:
            found |= bool(node.shape_env.evaluate_expr(sympy.Eq(*node.expr.args)))
    return found


def sized_by_data(program: torch.export.ExportedProgram) -> set[int]:
    """Returns the indexes of the outputs whose layout depends on a tensor's values."""
    outputs: Any = program.graph.output_node().args[0]
    return {i for i, node in enumerate(outputs) if free_unbacked_symbols(node.meta["val"])}


def static_shape(tensor: torch.Tensor) -> list[int | None]:
    sizes: list[Any] = list(tensor.shape)
    exprs = [size if isinstance(size, int) else size.node.expr for size in sizes]
    return [int(expr) if isinstance(expr, int) or expr.is_number else None for expr in exprs]


def size_conditions(tensors: Mapping[str, Any]) -> list[Expression]:
    """Returns what torch has assumed so far about the sizes of these fake inputs, as conditions."""
    # A size that tensors share is named after the first in this order, usually the sample.
    carriers = [name for name in tensors if name.startswith(CARRIER)]
    others = tensors.keys() - carriers
    ordered = sorted(others, key=lambda name: (-tensors[name].dim(), len(name), name))
    given = {
        size_variable(name, axis): size
        for name in ordered
        for axis, size in enumerate(tensors[name].shape)
    }
    ints = {name.removeprefix(CARRIER): tensors[name].shape[-1] for name in carriers}
    found: list[Expression] = [["==", name, n] for name, n in ints.items() if type(n) is int]
    sizes: dict[str, Any] = {
        name: size.node for name, size in (given | ints).items() if isinstance(size, torch.SymInt)
    }
    if not sizes:
        return found
    environment = next(iter(sizes.values())).shape_env
    names: dict[Any, str] = {}
    for variable, size in sizes.items():
        if size.expr.is_Symbol:
            names.setdefault(size.expr, variable)

    found += [
        ["==", variable, _translate(size.expr, names)]
        for variable, size in sizes.items()
        if names.get(size.expr) != variable
    ]
    asserted = (item for items in environment.deferred_runtime_asserts.values() for item in items)
    assumed = [environment.replace(guard.expr) for guard in (*environment.guards, *asserted)]
    kept = [*map(_allowing_size_one, assumed)]
    above_one = {s for expr in {*assumed} - {*kept} for s in expr.free_symbols}
    for symbol, variable in names.items():
        found += _range(variable, environment.var_to_range[symbol], symbol in above_one)
    asked = map(environment.replace, _asked_by_model.get(environment, ()))
    for expr in dict.fromkeys([*kept, *asked]):
        if expr.free_symbols and not _depends_on_data(expr, environment):
            found.append(_translate(expr, names))
    return found


def _allowing_size_one(guard: Any) -> Any:
    """Weakens a guard that rules out a size of 1. For example, `h > 1` becomes `h >= 1`."""
    operator = getattr(guard, "rel_op", "==")
    if operator == "==" or any(
        "Mod" in type(part).__name__ for part in guard.atoms(sympy.Function)
    ):
        return guard
    for relation in (guard, guard.reversed):
        larger, smaller = relation.args
        if relation.rel_op == ">=" and smaller == 2:
            return larger >= 1
        is_strict = relation.rel_op in (">", "!=") and smaller != 0 and not larger.is_number
        if is_strict and (larger / smaller).as_numer_denom()[1] == 1:
            return sympy.true if operator == "!=" else larger >= smaller
    return guard


def _depends_on_data(expr: Any, environment: Any) -> bool:
    """Whether a guard depends on a tensor's values. The library checks those guards itself."""
    return any(environment.is_unbacked_symint(symbol) for symbol in expr.free_symbols)


def _range(variable: str, bounds: Any, is_kept_above_one: bool) -> Iterator[Expression]:
    """Yields a size's bounds. If the lower one drops to 1, the guards behind it still apply."""
    lowest = int(bounds.lower)
    yield [">=", variable, 1 if is_kept_above_one or lowest <= 2 else lowest]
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
