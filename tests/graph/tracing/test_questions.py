"""What a call asks about a tensor, besides its values and layout, is never frozen unseen."""

import pytest
import torch
from torch import nn

from support.keys import Watcher
from support.modules import inputs, with_body
from warmpipe.graph.errors import BadMoment, ModelFault
from warmpipe.graph.results import state
from warmpipe.graph.tracing import attempts


def traced(question):
    module = with_body(lambda self, x, t: x * (2 if question(self, x) else 3))
    return attempts.trace(Watcher(module, *inputs()).call(), dynamic=False)


@pytest.mark.parametrize(
    ("name", "question"),
    [
        ("_version", lambda m, x: x._version),
        ("_version", lambda m, x: m.mix._version),
        ("_version", lambda m, x: x[0]._version),
        ("storage_offset", lambda m, x: x.storage_offset()),
        ("storage_offset", lambda m, x: x.as_strided([1], [1], 0).dim()),
        ("_base", lambda m, x: x._base is None),
        ("grad", lambda m, x: m.mix.grad is None),
        ("is_shared", lambda m, x: x.is_shared()),
        ("untyped_storage", lambda m, x: x.untyped_storage().nbytes()),
        ("data.p", lambda m, x: x.data_ptr() == m.offset.data_ptr()),
    ],
)
def test_a_question_that_nothing_checks_gets_no_graph(name, question):
    with pytest.raises(ModelFault, match=name):
        traced(question)


def test_flags_are_noted_and_layouts_are_free():
    def layout(m, x):
        return x.is_contiguous() and x.stride(0) and len(x) and x.is_cpu and x.type()

    assert traced(layout).interface.flags == []
    flags = traced(lambda m, x: m.mix.requires_grad or torch.is_inference(x)).interface.flags
    assert flags == ["is_inference", "requires_grad"]


def test_an_argument_that_is_part_of_the_module_is_in_the_key():
    watcher = Watcher(module := with_body(lambda self, x, held: x))
    for own, other in (module.offset, module.offset.clone()), (module.log, []):
        keys = [watcher.key(x=inputs()[0], held=each) for each in (other, own, other)]
        assert keys[0] == keys[2] != keys[1]
    watcher = Watcher(module := nn.Linear(2, 2).eval())  # Its calls take the quick way.
    assert watcher.key(input=module.weight.detach()) != watcher.key(input=module.weight)
    plain, own = (watcher.call(input=x) for x in (module.bias.data, nn.Parameter(module.bias.data)))
    assert plain.layout != own.layout


@pytest.mark.parametrize(
    ("keys", "other", "reason"),
    [
        (memory := torch.zeros(8), torch.from_numpy(memory.numpy()[2:]), "another input"),
        (torch.from_numpy(memory.numpy()[2:]), memory, "another input"),
        (torch.zeros(1, 4).expand(2, 4), torch.zeros(1), "whose elements"),
        (torch.zeros(6).unfold(0, 3, 1), torch.zeros(1), "whose elements"),
    ],
)
def test_a_filled_tensor_must_have_its_own_memory(keys, other, reason):
    call = Watcher(with_body(lambda self, cache, other: other), [keys], other).call()
    call.written = frozenset({"cache[0]"})
    with pytest.raises(BadMoment, match=reason):
        state.require_own_memory(call)


def test_a_held_tensor_may_not_change_its_shape():
    module = with_body(lambda self, cache: cache[0].t_() * 2)
    with pytest.raises(ModelFault, match=r"the shape of cache\[0\]"):
        attempts.trace(Watcher(module, [torch.ones(2, 2)]).call(), dynamic=False)


PATH = "/home/clients/unreleased"


@torch.library.custom_op("questions::labelled", mutates_args=())
def labelled(x: torch.Tensor, label: str) -> torch.Tensor:
    return x + 1


labelled.register_fake(lambda x, label: torch.empty_like(x))


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x, t: (x * 2, f"read from {PATH}"),
        lambda self, x, t: {PATH: x * 2},
        lambda self, x, t: labelled(x, PATH),
    ],
)
def test_a_path_that_a_graph_would_hold_gets_none(body):
    with pytest.raises(ModelFault, match="its entry would publish"):
        attempts.trace(Watcher(with_body(body), *inputs()).call(), dynamic=False)


def test_a_submodule_that_is_named_after_a_path_is_described_by_a_digest():
    call = Watcher(nn.ModuleDict({PATH: nn.Linear(2, 2)}).eval()).call()
    assert b"unreleased" not in call.fingerprint.structure
