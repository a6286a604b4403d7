"""A graph that calls a custom operator, as fast attention is, keeps its CUDA graph where it can."""

import pytest
import torch
from torch import nn

from support import gpu
from support.gpu import way

pytestmark = [pytest.mark.gpu, pytest.mark.compiles]

settings = {"gain": 1.0, "table": None}
calls = []


def attend(query):
    return torch.nn.functional.scaled_dot_product_attention(query, query, query)


def scaled(query):
    return attend(query) * settings["gain"]


def counting(query):
    calls.append(None)
    return attend(query)


def with_table(query):
    return attend(query) * settings["table"]


def waiting(query):
    return attend(query) * query.max().item()


def on_the_default_stream(query):
    """As a kernel does whose launch names no stream."""
    output = torch.empty_like(query)
    with torch.cuda.stream(torch.cuda.default_stream()):
        torch.mul(query, 2, out=output)
    return output


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(64, 64)

    def forward(self, hidden):
        return torch.ops.fast.attend(self.layer(hidden)) + hidden


def run(module, seed=0):
    hidden = torch.randn(1, 2, 16, 64, generator=torch.Generator().manual_seed(seed))
    return module(hidden.to("cuda", torch.float16))


def define(kernel, **options):
    schema = "(Tensor query) -> Tensor"
    operator = torch.library.custom_op(
        "fast::attend", kernel, mutates_args=(), schema=schema, **options
    )
    operator.register_fake(lambda query: query.new_empty(query.shape))
    return operator


@pytest.fixture
def twins(shared_cache):
    """Each kernel has the same declaration, so one graph serves them all."""
    return gpu.twins(
        shared_cache, lambda: Attention().eval().to("cuda", torch.half), run, mode="reduce-overhead"
    )


def ways(twins, *seeds):
    return [way(twins.agree(seed=seed)) for seed in seeds]


def test_it_is_replayed(twins):
    define(attend)
    assert ways(twins, 0, 1, 2) == ["captures", "replayed_calls", "replayed_calls"]


def test_one_that_diffusers_defines_is_replayed(twins, monkeypatch):
    """Its wrapper of FlashAttention 3, which lies in a library, around a kernel of ours."""
    from diffusers.models import attention_dispatch

    def flash(q, k, v, **_):
        output = attend(q.transpose(1, 2)).transpose(1, 2)
        return output, q.new_zeros(q.shape[0], q.shape[2], q.shape[1], dtype=torch.float32)

    monkeypatch.setattr(attention_dispatch, "flash_attn_3_func", flash)
    define(lambda query: attention_dispatch._wrapped_flash_attn_3(query, query, query)[0])
    assert ways(twins, 0, 1) == ["captures", "replayed_calls"]


def test_a_changed_setting_is_followed(twins, monkeypatch, warnings_logged):
    define(scaled)
    assert ways(twins, 0, 1) == ["captures", "replayed_calls"]
    monkeypatch.setitem(settings, "gain", 3.0)
    assert ways(twins, 1) == ["uncaptured_calls"]
    assert "reads changing data" in warnings_logged()[0]


def test_a_replaced_kernel_is_followed(twins):
    operator = define(attend)
    assert ways(twins, 0, 1) == ["captures", "replayed_calls"]
    operator.register_kernel("cuda", lambda query: query * 3)
    assert ways(twins, 1) == ["uncaptured_calls"]


def test_a_tensor_of_its_own_is_followed(twins, monkeypatch):
    monkeypatch.setitem(settings, "table", table := torch.ones(64).to("cuda", torch.half))
    define(with_table)
    assert ways(twins, 0) == ["captures"]
    table.mul_(2)
    assert ways(twins, 0) == ["replayed_calls"]
    table.data = table * 2
    assert ways(twins, 0) == ["uncaptured_calls"]


@pytest.mark.parametrize(
    ("kernel", "options", "reason"),
    [
        (counting, {}, "reads changing data"),
        (waiting, {}, "captur"),
        (on_the_default_stream, {}, "may not use the current stream"),
        (with_table, {}, "is a tensor on the CPU"),
        (attend, {"tags": [torch.Tag.cudagraph_unsafe]}, "tagged as unsafe"),
    ],
)
def test_where_a_replay_would_differ(kernel, options, reason, twins, monkeypatch, warnings_logged):
    monkeypatch.setitem(settings, "table", torch.tensor(2.0) if kernel is with_table else None)
    define(kernel, **options)
    assert ways(twins, 0, 1) == ["uncaptured_calls"] * 2
    (warning,) = warnings_logged()
    assert reason in warning.partition("without a CUDA graph")[2]
