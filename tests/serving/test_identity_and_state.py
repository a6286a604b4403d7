"""Calls that depend on which tensor is which, and calls whose effects must happen exactly once."""

import pytest
import torch
from torch import nn

import warmpipe
from warmpipe.graph.eager.shadow import Shadow
from warmpipe.graph.errors import HalfDone
from warmpipe.graph.results import state

pytestmark = pytest.mark.compiles


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def twins(cls, cache_dir, **options):
    """An attached module, a plain one, and the attachment."""
    ours, plain = cls(8, 8).eval(), cls(8, 8).eval()
    plain.load_state_dict(ours.state_dict())
    return ours, plain, warmpipe.attach(ours, cache_dir=cache_dir, **options)


def rand(seed=1):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))


class Skipping(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("empty", torch.zeros(4, 8))

    def forward(self, x, prompt):
        return super().forward(x if prompt is self.empty else x + prompt.cos())


def test_an_argument_that_is_a_buffer_gets_its_own_graph(tmp_path):
    ours, plain, cached = twins(Skipping, tmp_path)
    for _ in range(2):
        torch.testing.assert_close(ours(rand(), rand(2)), plain(rand(), rand(2)))
        torch.testing.assert_close(ours(rand(), ours.empty), plain(rand(), plain.empty))
    assert (cached.stats.compiles, cached.stats.compiled_calls) == (2, 4)


class ByVersion(nn.Linear):
    def forward(self, x, prompt, cache):
        if cache["seen"] != prompt._version:
            cache.update(seen=prompt._version, keys=super().forward(prompt))
        return x * cache["keys"]


class ById(nn.Linear):
    def forward(self, x, prompt, cache):
        cache.update(seen=id(prompt), keys=super().forward(prompt))
        return x * cache["keys"]


@pytest.mark.parametrize(("cls", "reason"), [(ByVersion, "_version"), (ById, "calls id")])
def test_a_prompt_that_is_known_by_more_than_its_values(cls, reason, tmp_path, warnings_logged):
    def requests(module):
        prompt, cache = rand(), {"seen": -1, "keys": None}
        for seed in range(2, 5):
            yield from (module(rand(), prompt, cache) for _ in range(2))
            prompt.copy_(rand(seed))

    ours, plain, _ = twins(cls, tmp_path)
    torch.testing.assert_close([*requests(ours)], [*requests(plain)])
    assert reason in warnings_logged()[0]


class Filling(nn.Linear):
    def forward(self, x, cache, past):
        cache["keys"].add_(super().forward(x))
        return past[0] * 2


def fill(module):
    keys = torch.ones(4, 8)
    return module(rand(), {"keys": keys}, (keys,)), keys


def test_a_tensor_that_is_filled_and_read_through_a_tuple(shared_cache, monkeypatch):
    monkeypatch.setenv("WARMPIPE_VERIFY", "1")
    ours, plain, cached = twins(Filling, shared_cache)
    for _ in range(2):
        torch.testing.assert_close(fill(ours), fill(plain))
    assert (cached.stats.compiled_calls, cached.stats.checks) == (2, 2)


def test_a_fault_of_the_shadow_does_not_agree_with_itself(tmp_path, monkeypatch, warnings_logged):
    run = Shadow._run

    def with_stale_past(shadow, arguments):
        past = arguments.named["past"]
        arguments.named["past"] = (past[0].clone(),)
        try:
            return run(shadow, arguments)
        finally:
            arguments.named["past"] = past

    monkeypatch.setattr(Shadow, "_run", with_stale_past)
    ours, plain, cached = twins(Filling, tmp_path)
    torch.testing.assert_close(fill(ours), fill(plain))
    assert cached.stats.compiled_calls == 0
    assert "disagrees with eager code:" in warnings_logged()[0]


def test_eager_code_never_runs_on_half_written_state(shared_cache, monkeypatch):
    ours, plain, _ = twins(Filling, shared_cache)
    fill(ours)

    def fill_and_fail(tensor, values):
        tensor.copy_(values)
        raise RuntimeError("the device is lost")

    monkeypatch.setattr(state, "fill", fill_and_fail)
    keys = torch.ones(4, 8)
    with pytest.raises(HalfDone, match="the device is lost"):
        ours(rand(), {"keys": keys}, (keys,))
    torch.testing.assert_close(keys, fill(plain)[1])


class Streaming(nn.Linear):
    @torch.inference_mode()
    def forward(self, x, window):
        window["keys"][window["filled"]] = super().forward(x[0])
        window["filled"] += 1
        return window["keys"].sum(0)


def test_state_that_only_inference_mode_can_write_is_written_once(tmp_path):
    def stream(module):
        with torch.inference_mode():
            window = {"filled": 0, "keys": torch.zeros(4, 8)}
        return module(rand(), window), window

    ours, plain, cached = twins(Streaming, tmp_path)
    for _ in range(2):
        torch.testing.assert_close(stream(ours), stream(plain))
    assert cached.stats.compiled_calls == 2


class Counting(nn.Linear):
    copies = 0

    def forward(self, x):
        if not x.is_contiguous():
            self.copies += 1
        return super().forward(x)


def test_an_effect_that_only_a_comparison_meets_happens_once(tmp_path):
    ours, plain, cached = twins(Counting, tmp_path, on_miss="compile")
    for x in rand(), rand().t().contiguous().t():
        torch.testing.assert_close(ours(x), plain(x))
    assert (ours.copies, cached.stats.compiled_calls, cached.stats.eager_calls) == (1, 1, 1)


class Failing(Counting):
    def forward(self, x):
        return super().forward(x).view(-1) + x.view(-1)


def test_a_call_that_fails_in_its_comparison_is_not_made_again(tmp_path):
    ours, _, cached = twins(Failing, tmp_path)
    ours(rand())
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        ours(rand().t().contiguous().t())
    assert (ours.copies, cached.stats.compiled_calls) == (1, 1)


class Remembering(nn.Linear):
    table = None

    def forward(self, x):
        if not torch.compiler.is_compiling():
            self.table = torch.ones(8)
        return super().forward(x)


def test_state_that_only_eager_code_keeps_is_a_disagreement(tmp_path):
    """So it is remembered. A call that could not be checked would be traced in every process."""
    module = Remembering(8, 8).eval()
    with pytest.raises(warmpipe.CompileError, match="return different things"):
        warmpipe.Cache(tmp_path).compile(module, [rand()])
    assert module.table is None
