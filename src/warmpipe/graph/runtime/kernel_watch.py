"""Decides whether a CUDA graph can stand for a graph's custom operators.

A replay repeats their launches and runs none of their Python. So that code is read as a model's is,
and the capture serves only while nothing that the code reads has changed.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch

from warmpipe.graph.errors import Unsupported
from warmpipe.graph.fingerprint.code import CodeWalker
from warmpipe.graph.fingerprint.snapshot import Snapshot
from warmpipe.graph.torch_compat import internals


class KernelWatch:
    """Watches what the operators' Python code reads. Raises `Unsupported` if it can't."""

    def __init__(self, operators: Collection[Any]) -> None:
        walker = _KernelWalker()
        walker.walk_operators(list(operators))
        walker.walk_remainder()
        for path, place in walker.tensors.items():
            if not place.read().is_cuda:
                raise Unsupported(f"{path} is a tensor on the CPU, which a replay would not read")
        places = walker.tensors.values()
        walker.watched.measures.append(lambda: [internals.position(at.read()) for at in places])
        self._snapshots = Snapshot(walker.watched), Snapshot(walker.library_code)

    def holds(self) -> bool:
        return all(snapshot.holds() for snapshot in self._snapshots)


class _KernelWalker(CodeWalker):
    """Describes an operator's Python kernels too. A fingerprint has only its declaration."""

    def walk_operators(self, operators: list[Any]) -> None:
        for operator in operators:
            name = operator.name()
            if operator.namespace in internals.TORCH_NAMESPACES or not self.is_new(operator, name):
                continue
            if torch.Tag.cudagraph_unsafe in operator.tags:
                raise Unsupported(f"{name} is tagged as unsafe for CUDA graphs")
            hidden = functools.partial(internals.has_hidden_kernel, operator)
            if hidden():
                raise Unsupported(
                    f"the Python of {name} can't be read. Define it with torch.library.custom_op"
                )
            self.watched.measures.append(hidden)
            self.walk(internals.python_kernels(operator), name)
