"""Runs the user's own module on the user's own arguments, to have a reference for a graph.

A shadow can't be that reference, since the graph was traced from one and shares its faults. What
the run writes to the call's state is noted and put back, so that the call still takes effect once.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.eager.shadow import run_eagerly
from warmpipe.graph.errors import BadCall, BadMoment
from warmpipe.graph.fingerprint.snapshot import Snapshot
from warmpipe.graph.ranks import stand_ins
from warmpipe.graph.results import outputs, state
from warmpipe.graph.torch_compat import internals


def run(
    call: Call,
    traced: outputs.Node,
    before: Mapping[str, torch.Tensor],
    weights: Sequence[torch.Tensor],
    have_inputs_changed: Callable[[], bool],
) -> object:
    """Returns the output with its changes, as a shadow does. `before` has copies of the tensors.

    Where `before` has no copy but the tensor itself, `have_inputs_changed` must notice a write.

    If the run fails, or changes more than the graph would, such as one of `weights`, that can't be
    put back. It then stands as the call itself: it sets `call.answer`, and raises `BadMoment`.
    """
    arguments = call.arguments
    holders = state.holders_at(state.addresses_in(traced) | call.written_in_module, call)
    snapshot, watch = Snapshot(arguments.walker.watched), state.StateWatch(holders)
    counts = [*map(internals.write_count, weights)]
    with stand_ins.alone() as collectives:
        try:
            output = run_eagerly(lambda: arguments.pass_to(call.fingerprint.forward))
            changes = watch.undo()
            if (
                snapshot.holds()
                and all(_is_intact(call, name, copy) for name, copy in before.items())
                and not have_inputs_changed()
                and call.fingerprint.still_describes_module()
                and counts == [*map(internals.write_count, weights)]
            ):
                return state.beside(output, changes, arguments, sorted(call.written))
            state.apply(changes, holders)
            call.answer = lambda: output
            raise BadMoment("the module or its arguments were changed while its graph was checked")
        except BadCall as error:
            call.answer = functools.partial(_raise, error.__cause__ or error)
            raise
        finally:
            if collectives:  # The answers of other ranks were made up.
                call.answer = None
            if not call.answer:
                watch.undo()
                for name in call.written:
                    state.fill(arguments.tensors[name], before[name])


def _is_intact(call: Call, name: str, copy: torch.Tensor) -> bool:
    """Whether an argument has its layout, and its values too unless the graph fills it."""
    tensor = call.arguments.tensors[name]
    if (tensor.shape, tensor.stride()) != (copy.shape, copy.stride()):
        return False
    return name in call.written or torch.equal(internals.bits(tensor), internals.bits(copy))


def _raise(error: BaseException) -> NoReturn:
    raise error
