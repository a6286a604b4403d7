"""Patches of torch, in the compiler child, that save time and change no graph's results."""

import types
import typing
from typing import Any

import sympy
import torch.fx.config
from torch._export.serde import serialize
from torch._inductor import dtype_propagation, sizevars, utils

from warmpipe.graph.torch_compat.patching import for_speed


def take() -> None:
    _expand_indexes()
    _read_the_schema_once()
    _set_up_dtype_rules_once()
    _note_no_stack_traces()


def _expand_indexes() -> None:
    """Finding strides is much of a dynamic build. Indexes need no more than expanding."""
    for_speed(sizevars, "sympy", lambda module: _with(module, simplify=sympy.expand))


def _read_the_schema_once() -> None:
    """Loading a program would work out a class's annotations again for each of its objects."""
    known: dict[type, dict[str, Any]] = {}

    def hints(cls: type, **options: Any) -> dict[str, Any]:
        if cls not in known:
            known[cls] = typing.get_type_hints(cls, **options)
        return known[cls]

    for_speed(serialize, "typing", lambda module: _with(module, get_type_hints=hints))


def _set_up_dtype_rules_once() -> None:
    """Their one handler would be set up again for each operation of each kernel."""
    rules: dict[str, object] = {}

    def set_up_if_changed(set_up: Any, self: object) -> None:
        if not rules or rules != utils.op_dtype_propagation_rules:
            set_up(self)
            rules.update(utils.op_dtype_propagation_rules)

    handler = dtype_propagation.DtypePropagationOpsHandler
    for_speed(handler, "__init__", lambda set_up: lambda self: set_up_if_changed(set_up, self))


def _note_no_stack_traces() -> None:
    """Each traced operation would note where it came from, which is nowhere in the model."""
    for_speed(torch.fx.config, "do_not_emit_stack_traces", lambda _: True)


def _with(module: object, **changes: object) -> object:
    return types.SimpleNamespace(**vars(module) | changes)
