"""A call that is like the one before reuses its description. No other call may."""

import contextlib
import itertools

import pytest
import torch
from diffusers.models.attention_processor import Attention

from support.keys import Watcher
from warmpipe.graph.errors import Unsupported

X = torch.randn(2, 4, 4, dtype=torch.complex64)
SAME = X.clone()

# The calls are only described, so the module need not take these.
ARGUMENTS = [
    {"a": X, "b": SAME},
    {"a": SAME, "b": X},
    {"b": X, "a": SAME},
    {"a": X, "b": X},
    {"a": X, "c": SAME},
    {"a": X, "b": (SAME,)},
    {"a": (X, SAME), "b": None},
    {"a": [X, SAME], "b": None},
    {"a": X, "b": SAME.transpose(1, 2)},
    {"a": X, "b": SAME[:1]},
    {"a": X, "b": SAME.conj()},
    {"a": X, "b": SAME._neg_view()},
    {"a": X, "b": SAME.to_sparse()},
    {"a": X, "b": SAME.to("meta")},
    {"a": X, "b": SAME.to(torch.complex128)},
    {"a": X, "b": torch.nn.Parameter(SAME)},
    *({"a": X, "b": value} for value in (1, True, 1.0, 2.0, "1", None, (), ((),), (1,), (True,))),
    *({"a": X, "timestep": value} for value in (1, 2)),
]


def description(watcher, arguments):
    try:
        call = watcher.call(**arguments)
    except Unsupported as error:
        return str(error)
    tensors = {name: id(tensor) for name, tensor in call.arguments.tensors.items()}
    return call.signature, call.layout, call.request.numbers, tensors, call.arguments.walker.facts


@pytest.fixture(params=["torch's guards", "ours"])
def module(request, monkeypatch):
    if request.param == "ours":
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    return Attention(4, heads=1, dim_head=4).eval()


def test_any_call_after_any_other_is_described_as_if_it_were_the_first(module):
    fresh = [description(Watcher(module), each) for each in ARGUMENTS]
    watcher = Watcher(module)
    for first, second in itertools.product(range(len(ARGUMENTS)), repeat=2):
        description(watcher, ARGUMENTS[first])
        assert description(watcher, ARGUMENTS[second]) == fresh[second], (first, second)


@pytest.mark.parametrize(
    "context",
    [
        contextlib.nullcontext,
        lambda: torch.autocast("cpu"),
        lambda: torch.backends.mkldnn.flags(enabled=False),
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ],
)
def test_only_a_switch_between_equal_calls_gives_a_new_request(module, context):
    watcher = Watcher(module)
    first = watcher.call(a=X)
    with context():
        second = watcher.call(a=SAME)
    assert second.arguments.tensors["a"] is SAME
    is_same = context is contextlib.nullcontext
    assert (second.request is first.request, second.signature == first.signature) == (is_same,) * 2
