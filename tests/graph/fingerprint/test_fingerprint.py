"""Pairs of keys, both ways: what must change a key, and what must not. Nothing is compiled."""

import copy
import functools
import itertools
import random
import sys
import types

import accelerate
import numpy as np
import pytest
import torch
import transformers
from diffusers.models import resnet
from diffusers.models.attention_dispatch import attention_backend
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from msgspec.structs import replace
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from support import models, scripts
from support.keys import Watcher, key_of
from support.modules import Net, inputs, net
from warmpipe.graph.errors import Unsupported
from warmpipe.graph.torch_compat import internals


def test_each_of_the_five_named_fields_changes_the_id():
    key = key_of(net())
    changed = [
        key.with_revision("r2"),
        key_of(net().half()),
        key_of(net(), *inputs(size=9)),
        replace(key, machine=replace(key.machine, torch_version="2.14.0")),
        replace(key, model=replace(key.model, force_upcast=True)),
    ]
    assert len({key.id, *(other.id for other in changed)}) == 6


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 1


class Doubled(nn.Conv2d):
    def forward(self, sample):
        return super().forward(sample) * 2


def rich_net():
    module = net()
    module.options = {"levels": [1, [2], []], "flags": {"a"}, "array": np.zeros(2)}
    module.helper = types.SimpleNamespace(slotted=Slotted(), pair=(torch.ones(1), 2))
    module.tables = {"a": 1, "b": 2}, {"c": 3}
    module.stages = nn.Sequential(nn.ReLU(), nn.Tanh())
    module.register_buffer("table", torch.ones(2, 2))
    return module


def reverse_stages(module):
    module.stages._modules["0"] = module.stages._modules.pop("0")


def move_between_lists(module):
    module.options["levels"][2].append(module.options["levels"][1].pop())


def move_between_dicts(module):
    first, second = module.tables
    moved = {"b": first.pop("b"), **second}
    second.clear()
    second.update(moved)


CHANGES = {
    "attribute": lambda m: setattr(m.conv, "padding_mode", "circular"),
    "new attribute": lambda m: setattr(m.conv, "extra", None),
    "renamed attribute": lambda m: setattr(m, "aide", vars(m).pop("helper")),
    "__dict__ replaced": lambda m: setattr(m.conv, "__dict__", vars(m.conv) | {"groups": 2}),
    "first buffer": lambda m: m.conv.register_buffer("extra", torch.ones(1)),
    "float for equal int": lambda m: setattr(m.conv, "groups", 1.0),
    "nested list": lambda m: m.options["levels"][1].append(3),
    "empty list": lambda m: m.options["levels"][2].append(3),
    "item moved": move_between_lists,
    "entry moved": move_between_dicts,
    "set": lambda m: m.options["flags"].add("b"),
    "array in place": lambda m: m.options["array"].fill(1),
    "slot": lambda m: setattr(m.helper.slotted, "value", 2),
    "tensor in a tuple": lambda m: setattr(m.helper, "pair", (torch.ones(2), 2)),
    "class": lambda m: setattr(m.conv, "__class__", Doubled),
    "order of children": reverse_stages,
    "child replaced": lambda m: m.stages.__setitem__(0, nn.GELU()),
    "submodule's mode": lambda m: m.conv.train(),
    "bias removed": lambda m: setattr(m.conv, "bias", None),
    "dtype of one weight": lambda m: setattr(m.mix, "data", m.mix.data.double()),
    "strides in place": lambda m: m.table.t_(),
    "memory format": lambda m: m.conv.to(memory_format=torch.channels_last),
    "tied tensors": lambda m: setattr(m, "offset", m.table),
    "patched method": lambda m: setattr(m.conv, "forward", functools.partial(m.conv.forward)),
    "patched root": lambda m: setattr(m, "forward", functools.partial(m.forward, scale=2)),
}


@pytest.mark.parametrize("shortcut", ["torch's versions", "none"])
@pytest.mark.parametrize("name", CHANGES)
def test_must_differ(name, shortcut, monkeypatch):
    if shortcut == "none":
        monkeypatch.setattr(internals, "dict_version", None)
    watcher = Watcher(rich_net(), *inputs())
    before = watcher.key()
    CHANGES[name](watcher.module)
    assert watcher.key().module != before.module


@pytest.mark.parametrize("shortcut", ["torch's versions", "none"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch, "cat"), (torch.fft, "fft"), (nn.Module, "__getattr__"), (nn.Conv2d, "forward")],
)
def test_a_function_that_is_replaced_between_calls_is_noticed(owner, name, shortcut, monkeypatch):
    if shortcut == "none":
        monkeypatch.setattr(internals, "dict_version", None)
    watcher, original = Watcher(rich_net(), *inputs()), getattr(owner, name)
    before = watcher.key()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *args: original(*args))
        assert watcher.key().module != before.module
    assert watcher.key() == before


SAME = {
    "weight values": lambda m: m.load_state_dict(models.unet(1).state_dict(), assign=True),
    "cast and back": lambda m: m.half().float(),
    "path": lambda m: m.register_to_config(_name_or_path="/somewhere/else"),
    "lists for tuples": lambda m: m.register_to_config(block_out_channels=[8]),
    "frozen": lambda m: m.requires_grad_(False),
    "its own method": lambda m: setattr(m.conv_in, "forward", m.conv_in.forward),
    "hook on the root": lambda m: m.register_forward_hook(print),
    "removed hook": lambda m: m.conv_in.register_forward_hook(print).remove(),
    "one processor for all": lambda m: m.set_attn_processor(AttnProcessor2_0()),
    "FreeU undone": lambda m: (m.enable_freeu(1.0, 1.0, 2.0, 2.0), m.disable_freeu()),
}


@pytest.mark.parametrize("name", SAME)
def test_must_not_differ(name):
    watcher = Watcher(models.unet(), *models.unet_inputs())
    before = watcher.key()
    SAME[name](watcher.module)
    assert watcher.key() == before


def test_saving_loading_and_copying_keep_the_key(tmp_path):
    unet = models.unet()
    unet.save_pretrained(tmp_path)
    others = type(unet).from_pretrained(tmp_path), copy.deepcopy(unet)
    assert len({key_of(m, *models.unet_inputs()).id for m in (unet, *others)}) == 1


def test_the_key_is_the_same_in_a_process_with_other_imports_and_hash_seed():
    started = scripts.run(
        """
        from support.modules import inputs, net
        from warmpipe.graph.call import CallDescriber
        from warmpipe.integrations.conventions import CONVENTIONS
        from warmpipe.keys.key import ModelKey
        module = net()
        module.names = {"a", "b", "c", "d"}
        describer = CallDescriber(module, CONVENTIONS)
        call = describer.describe(ModelKey("r1", "unet", None), module.forward, inputs(), {})
        report(id=call.request.key.id)
        """,
        PYTHONHASHSEED=99,
    )
    module = net()
    module.names = {"d", "c", "b", "a"}
    assert started["id"] == key_of(module).id


STRENGTH = 1


def strengthened(sample):
    return sample * STRENGTH


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (nn.Conv2d, "_conv_forward", lambda self, sample, weight, bias: sample),
        (nn.SiLU, "forward", nn.ReLU.forward),
        (functional, "scaled_dot_product_attention", lambda query, *_, **__: query),
        (functional, "silu", functional.relu),
        (functional, "conv2d", functools.wraps(functional.conv2d)(lambda *args: args[0])),
        (functional, "silu", accelerate.utils.convert_outputs_to_fp32(functional.silu)),
        (nn.SiLU, "forward", transformers.utils.generic.can_return_tuple(nn.SiLU.forward)),
        (resnet, "get_activation", strengthened),
        (sys.modules[__name__], "STRENGTH", 2),
        (strengthened, "__code__", (lambda sample: -sample).__code__),
    ],
)
def test_patched_code_changes_the_key_until_it_is_undone(owner, name, value, monkeypatch):
    watcher = Watcher(models.unet(), *models.unet_inputs())
    watcher.module.conv_act.forward = strengthened
    before = watcher.key()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        assert watcher.key() != before
    assert watcher.key() == before


def test_a_closures_variables_are_followed():
    factor = 1
    watcher = Watcher(net(), *inputs())
    watcher.module.conv.forward = lambda sample: sample * factor
    before = watcher.key()
    factor = 2
    assert watcher.key() != before


def test_classes_of_one_name_are_told_apart_by_their_code():
    def variant(body):
        return key_of(net(cls=type("Net", (Net,), {"forward": body}))).module

    assert variant(lambda self, x, t: x + 1) != variant(lambda self, x, t: x + 2)
    assert variant(lambda self, x, t: x + 1) == variant(lambda self, x, t: x + 1)


@pytest.mark.parametrize(
    "switch",
    [
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: attention_backend("_native_math"),
    ],
)
def test_global_switches_change_the_key(switch):
    watcher = Watcher(net(), *inputs())
    before = watcher.key()
    with switch():
        assert watcher.key().call.switches != before.call.switches
    assert watcher.key() == before


def test_arguments_are_keyed_by_name_and_floats_by_type():
    sample, timestep = inputs()
    key = key_of(net())
    assert Watcher(net()).key(timestep=timestep, sample=sample) == key
    assert key_of(net(), sample.to(memory_format=torch.channels_last), timestep) == key
    assert key_of(net(), scale=0.5) == key_of(net(), scale=0.7) != key_of(net(), scale=2)
    assert key_of(net(), sample, 5) == key_of(net(), sample, 6) != key


def test_text_and_paths_stay_out_of_the_key():
    module = net()
    module.source = "/home/someone/model"
    call = Watcher(module, *inputs()).call(scale="a private prompt")
    assert b"private" not in call.signature[0]
    assert b"someone" not in call.fingerprint.structure


@pytest.mark.parametrize(
    ("text", "is_shown"),
    [
        ("hf_madeUpTokenThatReadsLikeWords", False),
        ("3f9a1c07be52d84e90aa61c3d7f0b2e5", False),
        ("Zk3pQx9TvB2mLr7WcY4nHd8s", False),
        ("gpu-7.corp.example", False),
        ("10.0.3.17", False),
        ("KVAECachedResnetBlock3D", True),
        ("0.43.0.dev0", True),
    ],
)
def test_tokens_and_host_names_stay_out_of_the_key(text, is_shown):
    module = net()
    module.setting = text
    assert (text.encode() in Watcher(module, *inputs()).call().fingerprint.structure) == is_shown


def count_calls(sample):
    global STRENGTH
    STRENGTH += 1
    return sample


class Packed(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (torch.Generator(), "extra is a Generator"),
        (iter([1]), "extra is a list_iterator"),
        (itertools.count(), "extra is a count"),
        (torch.ones(1).as_subclass(Packed), "tensor subclass"),
        (torch.ones(1, device="meta"), "offloaded"),
        (torch.eye(2).to_sparse(), "not a dense tensor"),
        (count_calls, "assigns to STRENGTH"),
        (lambda sample: sample * random.random(), "uses random"),
    ],
)
def test_what_cannot_be_described_is_refused_by_name(value, reason):
    module = net()
    module.extra = value
    with pytest.raises(Unsupported, match=reason):
        key_of(module)


def toggles(pipe):
    """Changes that undo themselves when made again."""
    unet = pipe.unet

    def flip(owner, name, one, other):
        return lambda: setattr(owner, name, one if getattr(owner, name) == other else other)

    def adapter():
        if getattr(unet, "peft_config", None):
            pipe.unload_lora_weights()
        else:
            pipe.load_lora_weights(lora, adapter_name="a")

    def when_loaded(action):
        return lambda: getattr(unet, "peft_config", None) and action()

    lora, attention = models.lora(1), unet.down_blocks[0].attentions[0].transformer_blocks[0].attn1
    weights, switches = (
        itertools.cycle([0.5, 1.0]),
        itertools.cycle([pipe.disable_lora, pipe.enable_lora]),
    )
    freeu = itertools.cycle([lambda: unet.enable_freeu(0.5, 0.5, 1.5, 1.5), unet.disable_freeu])
    return [
        flip(unet.conv_in, "padding_mode", "zeros", "reflect"),
        flip(unet.conv_norm_out, "eps", 1e-5, 0.5),
        flip(unet.up_blocks[0].resnets[0], "output_scale_factor", 1, 3),
        flip(unet.time_proj, "flip_sin_to_cos", True, False),
        flip(unet.config, "center_input_sample", False, True),
        flip(attention, "processor", attention.processor, AttnProcessor()),
        flip(attention, "scale", attention.scale, 5.0),
        lambda: unet.conv_out.bias.data.neg_(),
        lambda: setattr(unet.conv_in, "weight", nn.Parameter(-unet.conv_in.weight)),
        lambda: next(freeu)(),
        adapter,
        when_loaded(lambda: pipe.set_adapters("a", next(weights))),
        when_loaded(lambda: next(switches)()),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_a_changed_output_always_means_a_changed_key_or_other_inputs(seed):
    pipe = models.stable_diffusion()
    watcher = Watcher(pipe.unet, *models.unet_inputs(tokens=3))
    changes, choose, outputs = toggles(pipe), random.Random(seed).choice, {}
    for _ in range(40):
        change = choose(changes)
        for _ in range(choose([1, 1, 2, 3])):
            change()
            call = watcher.call()
            weights = b"".join(weight.detach().numpy().tobytes() for weight in call.weights)
            seen_by_graph = call.request.key.id, str(call.request.numbers), hash(weights)
            with torch.no_grad():
                output = pipe.unet(*watcher.args).sample
            assert torch.equal(outputs.setdefault(seen_by_graph, output), output)
        assert call.request.key == key_of(pipe.unet, *watcher.args)
    assert len({float(output.sum()) for output in outputs.values()}) > 15
