"""Which entry explains a miss, and in which words. The entries are stand-ins."""

import pytest
from msgspec.structs import replace

from support.entries import make_entry, make_key
from warmpipe.errors import Difference
from warmpipe.keys import explain
from warmpipe.keys.key import Request, TensorKey
from warmpipe.keys.manifest import Manifest
from warmpipe.store import Store

READINGS = [["==", f"value of app:{name}", 1] for name in "ABC"]


@pytest.mark.parametrize(
    "cause",
    [
        {"conditions": READINGS},
        {"libc": "glibc 9", "cpu_level": "x86-64-v4"},
        {"torch_version": "2.1.0", "libc": "glibc 9"},
        {"libraries": {"diffusers": "0.30.0"}, "padding_mode": "as that release has it"},
    ],
)
def test_this_calls_graph_is_nearer_than_one_for_another_size(cause, tmp_path):
    store = Store(tmp_path)
    for side in range(9, 30):
        store.publish(*make_entry(shape=(1, 4, side, side)))
        store.publish(*make_entry(shape=(1, 4, side, side), **cause))
    own = store.publish(*make_entry(**cause))
    assert store.nearest(Request(make_key())) == own


def test_this_model_with_guidance_is_nearer_than_another_model_without(tmp_path):
    def with_text(key):
        batch = key.call.tensors["sample"].shape[0]
        tensors = key.call.tensors | {"text": TensorKey(["float32"], [batch, 77], "cpu")}
        return replace(key, call=replace(key.call, tensors=tensors))

    def add(**fields):
        manifest, blobs = make_entry(**fields)
        made = Manifest.create(with_text(manifest.key), blobs, model="m", build_seconds=1)
        return Store(tmp_path).publish(made, blobs)

    guided = add(shape=(2, 4, 8, 8))
    add(padding_mode="circular")
    assert Store(tmp_path).nearest(Request(with_text(make_key()))) == guided


@pytest.mark.parametrize(
    "difference",
    [
        Difference("forward", "code 0123456789abcdef", "code fedcba9876543210"),
        Difference("structure", "a" * 64, "b" * 64),
        Difference("members of the world", "members of the world == 12345678", "87654321"),
    ],
)
def test_no_digest_is_shown(difference):
    for text in explain.table([difference]), explain.in_one_line([difference]):
        assert difference.field in text and "the same" in text
        assert difference.requested not in text
