"""Describes how to call a compiled library, and how to turn its results into the output."""

from collections.abc import Callable

import torch

from warmpipe.graph.call import BEFORE_INTS, Call
from warmpipe.graph.results import outputs, placement
from warmpipe.graph.results.placement import Placement
from warmpipe.keys.encoding import Strict, sha256

Tensors = list[torch.Tensor]

CARRIER = "size "
"""The prefix of the name of an input that carries an int. The rest is the int's path."""


def carrier(value: int, device: torch.device) -> torch.Tensor:
    """An empty tensor with the int as its last size, so that a graph can compute shapes from it."""
    return torch.empty(0, value, dtype=torch.float32, device=device)


class Form(Strict, frozen=True):
    """The structure and memory layout of eager code's output, for one layout of the inputs."""

    output: outputs.Node
    placements: list[Placement]
    sources: list[int]
    """For each output tensor, the index of the library's result that has its values."""

    def filled(
        self, results: Tensors, inputs: Tensors, given: Callable[[str], object] = outputs.Given
    ) -> object:
        """Builds the output from the results. `inputs` has the call's tensors, then the weights."""
        chosen = [results[index] for index in self.sources]
        return outputs.rebuild(self.output, placement.place(chosen, self.placements, inputs), given)


class Interface(Strict, frozen=True, omit_defaults=True):
    """The `interface` blob. The library takes the tensors, the numbers if any, then the weights."""

    tensors: list[str]
    """The names of the arguments' tensors, and then those of the carriers of their ints."""
    numbers: list[str]
    weights: int
    output: outputs.Node
    uploads: list[str] = []  # noqa: RUF012
    """The tensors that the caller passes on the CPU, and that must be moved to the GPU first."""
    uploaded_weights: list[int] = []  # noqa: RUF012
    """The indexes of the weights that lie on the CPU, and that the library takes on the GPU."""
    capturable: bool = False
    """Whether the library only launches GPU kernels and calls custom operators."""
    checked: dict[str, Form] = {}  # noqa: RUF012
    """The output's form for each layout, with its `circumstances`, that the build checked."""
    borrows: bool = False
    """Whether the graph contains a tensor made before the call, such as a memoized table."""
    written: list[str] = []  # noqa: RUF012
    """The arguments' tensors that the call fills in place. The library returns their values."""
    flags: list[str] = []  # noqa: RUF012
    """What the call asks of tensors that no key holds, such as `requires_grad`."""
    groups: list[str] = []  # noqa: RUF012
    """The names of the process groups that the library uses, by position."""
    communicates: bool = False
    """Whether a run makes collective calls. It must then happen exactly once for each call."""
    built_without_weights: bool = False
    """Whether the build's comparison had only made-up weights, so that a real call is owed one."""

    @property
    def ints(self) -> list[str]:
        """The paths of the ints that the library takes."""
        return [name.removeprefix(CARRIER) for name in self.tensors if name.startswith(CARRIER)]

    def circumstances(self, call: Call) -> str:
        """What eager code may act on besides the key and the layout. For most graphs, nothing."""
        tensors, text = call.arguments.tensors, ""
        for flag in self.flags:
            answers = (getattr(tensor, flag) for tensor in (*tensors.values(), *call.weights))
            listed = bytes(str([each() if callable(each) else each for each in answers]), "ascii")
            text += f" {flag} {sha256(listed)[:16]} {torch.is_inference_mode_enabled()}"
        # Eager code can write to such a tensor only if the model itself enters inference mode.
        if self.written and not torch.is_inference_mode_enabled():
            text += "".join(f" inference {n}" for n in self.written if tensors[n].is_inference())
        if call.request.ints and (names := self.ints):
            text += f"{BEFORE_INTS}{[call.request.ints[name] for name in names]}"
        return text
