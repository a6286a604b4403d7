"""How to call a compiled library, and what to make of its results."""

import torch

from warmpipe.graph.results import outputs, placement
from warmpipe.graph.results.placement import Placement
from warmpipe.keys.records import Record

Tensors = list[torch.Tensor]


class Form(Record, frozen=True):
    """What eager code returns for one layout of the inputs, less the values."""

    output: outputs.Node
    placements: list[Placement]
    sources: list[int]
    """For each tensor, the library's result that has its values."""

    def filled(self, results: Tensors, inputs: Tensors) -> object:
        """What the caller gets. `inputs` are the call's tensors, and then the weights."""
        chosen = [results[index] for index in self.sources]
        return outputs.rebuild(self.output, placement.place(chosen, self.placements, inputs))


class Interface(Record, frozen=True, omit_defaults=True):
    """The `interface` blob. The library takes the tensors, the numbers if any, then the weights."""

    tensors: list[str]
    numbers: list[str]
    weights: int
    output: outputs.Node
    uploads: list[str] = []  # noqa: RUF012
    """The tensors that come on the CPU, and that the library takes on its GPU."""
    capturable: bool = False
    """Whether the library only launches GPU kernels and calls custom operators."""
    checked: dict[str, Form] = {}  # noqa: RUF012
    """The layouts of inputs on which the graph agreed with eager code when it was built."""
    borrows: bool = False
    """Whether it holds a tensor that its code found ready-made, as in a memoized helper."""
