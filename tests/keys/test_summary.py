"""A miss names its causes, in a few lines."""

import re

import pytest
import torch
from peft import LoraConfig

import warmpipe
from support import models
from support.entries import make_entry
from support.modules import inputs, net
from warmpipe.errors import Difference
from warmpipe.graph.fingerprint.fingerprint import Fingerprint
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.keys import explain
from warmpipe.keys.encoding import canonical
from warmpipe.keys.key import Request
from warmpipe.lookup import Caches, Lookup
from warmpipe.store import Store

DIGESTS = Difference("structure", "0" * 64, "1" * 64)


def lines(cached, wanted, *others):
    found = explain.with_structure([*others, DIGESTS], cached, wanted)
    return [re.sub(" {4,}", ": ", line.strip()) for line in explain.table(found).splitlines()]


def structure(model):
    return Fingerprint(model, model.forward, CONVENTIONS).structure


def with_loras(*loras, model=None):
    model = model or models.unet()
    for index, (rank, *targets) in enumerate(loras):
        model.add_adapter(LoraConfig(target_modules=targets, r=rank), f"lora{index}")
    if loras:
        model.set_adapters([f"lora{index}" for index in range(len(loras))])
    return structure(model.eval())


@pytest.mark.parametrize(
    ("cached", "wanted", "expected"),
    [
        (
            [(16, "to_q", "to_out.0")],
            [(4, "to_q", "to_out.0")],
            ["LoRA on to_out.0, to_q (4 layers): cached rank 16, requested 4"],
        ),
        ([], [(4, "to_q")], ["LoRA on to_q (2 layers): cached none, requested rank 4"]),
        (
            [(4, "to_q", "conv_out")],
            [(4, "to_q", "to_v")],
            [
                "LoRA on conv_out: cached rank 4, requested none",
                "LoRA on to_v (2 layers): cached none, requested rank 4",
            ],
        ),
        (
            [(4, "to_q")],
            [(4, "to_q"), (8, "to_q")],
            ["LoRA 2 on to_q (2 layers): cached none, requested rank 8"],
        ),
    ],
)
def test_another_lora(cached, wanted, expected):
    assert lines(with_loras(*cached), with_loras(*wanted)) == expected


def test_a_lora_hides_no_other_change_and_a_program_gets_every_difference():
    changed = models.unet()
    changed.conv_in.padding_mode = "circular"
    cached, wanted = with_loras((16, "to_q")), with_loras((4, "to_q"), model=changed)
    assert lines(cached, wanted)[1:] == ["conv_in.padding_mode: cached zeros, requested circular"]
    found = explain.with_structure([DIGESTS], cached, wanted)
    refusal = explain.refusal(make_entry()[0], found)
    assert "rank 16, requested 4" in str(refusal)
    assert len(refusal.differences) == 2 * 5 + 1
    assert ("conv_in.padding_mode", "zeros", "circular") in refusal.differences


def test_one_change_in_many_layers_is_one_line():
    changed = models.unet()
    convolutions = [layer for layer in changed.modules() if isinstance(layer, torch.nn.Conv2d)]
    for layer in convolutions:
        layer.padding_mode = "circular"
    plain = structure(models.unet())
    assert lines(plain, structure(changed)) == [
        f"conv_in.padding_mode and {len(convolutions) - 1} more: cached zeros, requested circular"
    ]
    (line,) = lines(plain, structure(models.unet().to(memory_format=torch.channels_last)))
    assert re.match(r"conv_in.weight layout and \d+ similar: .* strides", line)


def test_a_replaced_submodule_is_one_line():
    changed = models.unet()
    changed.conv_out = torch.nn.Sequential(changed.conv_out)
    (line,) = lines(structure(models.unet()), structure(changed))
    assert re.fullmatch(r"conv_out.__class__: cached .*Conv2d, requested .*Sequential", line)


@pytest.mark.parametrize("fact", ["quantization", "layerwise casting"])
def test_how_weights_are_stored_comes_first_and_stands_for_them(fact):
    plain = {f"layers.{n}.weight dtype": "float32" for n in range(50)} | {"config.eps": "1"}
    stored = {f"layers.{n}.weight.data dtype": "int8" for n in range(50)} | {"config.eps": "2"}
    shape = Difference("sample shape", [1], [2])
    assert lines(canonical(plain), canonical(stored | {fact: "int8"}), shape) == [
        f"{fact}: cached none, requested int8",
        "sample shape: cached [1], requested [2]",
        "config.eps: cached 1, requested 2",
    ]


def test_another_casting_is_one_line():
    cast = [models.flux_transformer(), models.flux_transformer()]
    cast[0].enable_layerwise_casting(torch.float8_e4m3fn)
    cast[1].enable_layerwise_casting(torch.float8_e5m2)
    assert lines(*map(structure, cast)) == [
        "layerwise casting: cached float8_e4m3fn to float32, requested float8_e5m2 to float32"
    ]


def test_another_version_of_a_library_stands_for_its_code():
    old, new = ({"<diffusers.models.resnet> source": n * 16, "config.eps": n} for n in "12")
    version = Difference("diffusers version", "0.42.0", "0.43.0")
    assert lines(canonical(old), canonical(new), version) == [
        "diffusers version: cached 0.42.0, requested 0.43.0",
        "config.eps: cached 1, requested 2",
    ]


def test_a_long_table_keeps_the_shape():
    dtypes = [Difference(f"input{n} dtype", "float32", "float16") for n in range(20)]
    shown = explain.table([*dtypes, Difference("sample shape", [1], [2])]).splitlines()
    assert shown[-2].split()[:2] == ["sample", "shape"]
    assert shown[-1] == "  and 9 more"


def test_a_miss_in_an_empty_cache_names_the_inputs(tmp_path):
    cached = warmpipe.attach(net(), cache_dir=tmp_path, on_miss="raise")
    with pytest.raises(warmpipe.CacheMiss) as miss:
        cached.warm(*inputs(batch=2))
    assert "\nThe call has sample float32 [2, 3, 8, 8], timestep " in str(miss.value)
    assert "pull it, or check WARMPIPE_CACHE_DIR" in str(miss.value)


def test_a_mismatch_of_something_else_names_the_inputs(tmp_path):
    store = Store(tmp_path)
    store.publish(*make_entry())
    manifest, blobs = make_entry(padding_mode="circular")
    request = Request(manifest.key)
    lookup = Lookup(
        *(Caches(store), request, request.folders(), "", blobs["structure"]),
        *(True, False, list, str, print),
    )
    assert str(lookup.explain_miss("Build it.").error).splitlines()[1:] == [
        "  conv.padding_mode    cached 'zeros', requested 'circular'",
        "The call has sample float32 [1, 4, 8, 8].",
        "Build it.",
    ]
