"""Answers one thread's collective calls locally, so that a build talks to no other rank.

The other ranks may be warm, building, or waiting for this one's lock. Every collective ends in a
c10d operator, also from a custom operator or a compiled library. So those get a kernel in front of
their own, which passes other threads' calls on. It stays, since another thread may be inside it.
"""

import contextlib
import functools
import gc
import inspect
import math
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from warmpipe.graph.errors import Unrepeatable
from warmpipe.graph.ranks import collectives, groups
from warmpipe.graph.ranks.collectives import Collective
from warmpipe.graph.torch_compat import internals
from warmpipe.system.lazy import lazy

_KEY = torch._C.DispatchKey.BackendSelect  # A dispatch mode turns off all keys that come earlier.
_BACKENDS = torch._C._dispatch_keyset_full_after(_KEY)
_MEMOIZED = type(functools.cache(print))
_FRAMES_OF_ALONE = 3  # Those between a `with alone()` and `_callers`, which end before the block.

Calls = list[tuple[object, ...]]
"""The collectives of one run, each with all that the other ranks must agree on."""


class _Run:
    def __init__(self, *, is_strict: bool) -> None:
        self.calls: Calls = []
        self.is_strict = is_strict
        self.depth = len(_callers()) - _FRAMES_OF_ALONE

    @lazy
    def memoized(self) -> set[CodeType | None]:
        found = (inspect.unwrap(each) for each in gc.get_objects() if type(each) is _MEMOIZED)
        return {getattr(function, "__code__", None) for function in found}


class _Thread(threading.local):
    runs: tuple[_Run, ...] = ()


_thread = _Thread()


def are_ranks_in_step() -> bool:
    """Whether other ranks may wait for this thread, so that no call may be skipped or repeated."""
    return groups.world() is not None and not _thread.runs


def is_job_made_up() -> bool:
    """Whether this process only pretends to be a rank, so that its back end is not the job's."""
    return any(not run.is_strict for run in _thread.runs)


@contextlib.contextmanager
def alone(*, is_strict: bool = True) -> Iterator[Calls]:
    """Stands in for the other ranks, and lists the collectives that the block makes.

    If `is_strict`, a collective that no graph can repeat raises `Unrepeatable`.
    """
    if groups.world() is None:
        yield []
        return
    _register()
    outer, run = _thread.runs, _Run(is_strict=is_strict)
    _thread.runs = *outer, run
    try:
        yield run.calls
    finally:
        _thread.runs = outer


@functools.cache
def _register() -> object:
    library = torch.library.Library("c10d", "IMPL")
    for operator in internals.operators_in("c10d"):
        if "process_group" in internals.argument_names(operator):
            kernel = functools.partial(_stand_in, operator)
            library.impl(operator, kernel, _KEY.name, with_keyset=True)
    return library  # The kernels last as long as it does.


def _stand_in(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if not _thread.runs:
        return operator.redispatch(keys & _BACKENDS, *args, **kwargs)
    run = _thread.runs[-1]
    try:
        call = Collective.of(operator, args, kwargs)
    except Unrepeatable:
        if run.is_strict:
            raise
        return _answer_somehow(operator, args, kwargs)
    if run.is_strict:
        for code in _callers()[run.depth :]:
            if code in run.memoized:  # It would keep the made-up answer.
                raise Unrepeatable(f"it memoizes what other ranks answer, in {code.co_name}")
    _answer(call, len(run.calls))
    tensors = [(t.dtype, *t.shape) for t in (*call.received, *call.sent)]
    noted = call.name, call.group.group_name, call.option, call.splits, tensors
    for each in _thread.runs:
        if each.is_strict:
            each.calls.append(noted)
    return collectives.finished(operator, args[0])


def _callers() -> list[CodeType]:
    """The code that led here, outermost first."""
    return [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1))][::-1]


def _answer_somehow(operator: Any, args: Any, kwargs: Any) -> Any:
    """Leaves nothing undefined after a call between two ranks, as sharding a model makes."""
    name, given = operator.overloadpacket.__name__, internals.arguments(operator, args, kwargs)
    if "scatter" in name or name.startswith(("gather", "recv")):
        sent = internals.leaves(given.get("input_tensors", []))
        for target in internals.leaves(args[0]):
            if sent:
                target.copy_(sent[0])
            else:
                target.zero_()
    return collectives.finished(operator, args[0])


def _answer(call: Collective, turn: int) -> None:
    """Fills the received tensors as if the other ranks had sent about what this one did.

    Floats depend on the rank, the turn and every element that was sent, so that a comparison sees
    a mistake in any of them. They keep their signs, and integers their values, to stay valid.
    """
    rank, sent = call.group.rank(), [each.reshape(-1) for each in call.sent or call.received]
    if call.name == "broadcast_" and rank != call.option:  # What it holds may be undefined.
        sent = [*map(torch.ones_like, sent)]
    if len(sent) > len(call.received):
        sent = [torch.cat(sent)]
    for index, target in enumerate(call.received):
        source, count = sent[index % len(sent)], target.numel()
        if not count:
            continue
        source = source if source.numel() else source.new_ones(1)
        rows = math.ceil(source.numel() / count)
        repeats = math.ceil(rows * count / source.numel())
        values = source.repeat(repeats)[: rows * count].view(rows, count)
        if target.is_floating_point():
            first = 1 + (rank + index + 3 * turn) % 7 / 16
            wide = torch.float64 if target.dtype == torch.float64 else torch.float32
            ramp = torch.linspace(first, 0.7 * first, rows * count, device=target.device)
            values = (values.to(wide) * ramp.view(rows, count)).mean(0, keepdim=True)
        target.copy_(values[0].view(target.shape))
