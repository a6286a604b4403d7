"""Measures how much of a model's work ran in graphs, without touching the model."""

import sys

from torch import nn

_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def share_in_graphs(run_attached, run_plain) -> float:
    """The share of linear and convolution layer calls that `run_attached()` spared Python.

    It must be a warm call: building a graph runs the layers too.
    """
    eager, every = eager_layer_calls(run_attached), eager_layer_calls(run_plain)
    if not every:
        raise ValueError("the plain model calls no linear or convolution layer")
    return max(0.0, 1 - eager / every)


def eager_layer_calls(run) -> int:
    """Counted by a profiler on this thread, as a hook or a patch would change what is served."""
    count = 0

    def on_event(frame, event, _):
        nonlocal count
        if event == "call" and (layer := _layer_of(frame)) is not None:
            count += layer is not _layer_of(frame.f_back)  # `super().forward` is the same call.

    previous = sys.getprofile()
    sys.setprofile(on_event)
    try:
        run()
    finally:
        sys.setprofile(previous)
    return count


def _layer_of(frame):
    if frame.f_code.co_name != "forward":
        return None
    owner = frame.f_locals.get("self")
    return owner if isinstance(owner, _LAYERS) else None
