"""One graph for sizes that arrive as ints or through `len`, and for the floats in a tuple."""

import dataclasses

import diffusers
import pytest
import torch
from torch import nn

import warmpipe
from support import models
from support.twins import Twins
from support.versions import IS_OLDEST_TORCH

pytestmark = pytest.mark.compiles


def linear(cls):
    return lambda: models.seeded(cls, 0, 8, 8)


def rand(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.wide
def test_qwen_image_has_one_graph_for_all_pictures_and_prompts(tmp_path):
    def make():
        sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 16}
        heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (8, 4, 4)}
        return models.seeded(
            diffusers.QwenImageTransformer2DModel, 0, num_layers=1, **sizes, **heads
        )

    def run(model, height, width, tokens):
        prompt = rand(1, tokens, 16), torch.ones(1, tokens, dtype=torch.long)
        shapes = [[(1, height, width)]]
        return model(rand(1, height * width, 16), *prompt, torch.tensor([0.5]), shapes).sample

    twins = Twins(make, run, cache_dir=tmp_path, dynamic=True)
    assert twins.agree(height=4, width=6, tokens=7).compiles == 1
    twins.same_graph(height=4, width=6, tokens=11)
    twins.same_graph(height=6, width=4, tokens=11)
    twins.same_graph(height=8, width=10, tokens=9)


class Positions(nn.Linear):
    def forward(self, tokens):
        return super().forward(tokens) + torch.arange(len(tokens))[:, None].sin()


def test_len_fixes_no_axis(tmp_path):
    def run(module, tokens):
        return module(rand(tokens, 8))

    twins = Twins(linear(Positions), run, cache_dir=tmp_path, dynamic=True)
    assert twins.agree(tokens=5).compiles == 1
    twins.same_graph(tokens=7)
    twins.same_graph(tokens=11)


class Blend(nn.Linear):
    def forward(self, x, weights, pair=None):
        result = super().forward(x) * weights[0] + x * weights[1]
        return result + pair[0] * pair[1][0] if pair else result


def blend(module, weights, scale=None, sample=None):
    pair = scale and (rand(1, 8), (scale, "text"))
    return module(rand(4, 8) if sample is None else sample, weights, pair)


def test_floats_in_tuples_share_a_graph(tmp_path):
    twins = Twins(linear(Blend), blend, cache_dir=tmp_path)
    assert twins.agree(weights=(0.5, 0.4), scale=0.3).compiles == 1
    twins.same_graph(weights=(0.25, 0.7), scale=0.3)
    twins.same_graph(weights=(0.25, 0.7), scale=0.9)


def test_a_graph_whose_key_states_the_floats_serves_only_those(tmp_path, monkeypatch):
    """An earlier release wrote such keys."""
    with monkeypatch.context() as patch:
        patch.setattr("warmpipe.graph.fingerprint.values.ValueWalker._can_write", lambda *_: False)
        Twins(linear(Blend), blend, cache_dir=tmp_path, dynamic=True).agree(weights=(0.5, 0.4))
    twins = Twins(linear(Blend), blend, cache_dir=tmp_path, on_miss="raise")
    # A flat input at a new size is also compared on made-up values, which must keep the floats.
    assert twins.agree(weights=(0.5, 0.4), sample=torch.ones(9, 8)).loads == 1
    with pytest.raises(warmpipe.ArtifactMismatch, match=r"weights.*\(0.5, 0.4\)"):
        twins.agree(weights=(0.5, 0.3))


@dataclasses.dataclass
class Notes:
    skip: int
    kept: int = 0
    offset: torch.Tensor | None = None


class Window(nn.Linear):
    def forward(self, x, sides, notes):
        rows = super().forward(x)[:, notes.skip :] + notes.offset[:, None]
        notes.kept = rows.shape[1] + 1000
        return rows.view(-1, *sides[0], 8).cumsum(1), sides[0][1] * 2


def test_ints_go_in_and_come_out(tmp_path):
    sides = [None]

    def run(module, height, width, skip, batch=1):
        sides[0], notes = (height, width), Notes(skip, offset=rand(batch, 8))
        output, twice = module(rand(batch, height * width + skip, 8), sides, notes)
        assert (type(twice), twice, sides) == (int, 2 * width, [(height, width)])
        assert (notes.skip, notes.kept) == (skip, height * width + 1000)
        return output.flatten(1, 2)

    twins = Twins(linear(Window), run, cache_dir=tmp_path / "cache", dynamic=True)
    assert twins.agree(height=2, width=6, skip=6).compiles == 1
    for _ in range(2):  # The second time, nothing is compared with eager code.
        twins.same_graph(height=4, width=3, skip=6)  # The tensors have the same sizes.
        twins.same_graph(height=2, width=6, skip=6)
        twins.same_graph(height=5, width=5, skip=2, batch=3)

    assert warmpipe.Cache(tmp_path / "cache").verify().ok
    remote = {"remotes": [tmp_path / "cache"], "trust_unsigned": True}
    warm = Twins(linear(Window), run, cache_dir=tmp_path / "empty", on_miss="raise", **remote)
    assert warm.agree(height=3, width=7, skip=4).loads == 1


class Deceptive(nn.Linear):
    def forward(self, x, n):
        is_wrong = not torch.compiler.is_compiling() and n == 6
        return super().forward(x) * (-n if is_wrong else n)


def test_each_new_int_is_compared_with_eager_code(tmp_path, warnings_logged):
    def run(module, n):
        return module(rand(4, 8), n)

    twins = Twins(linear(Deceptive), run, cache_dir=tmp_path, dynamic=True)
    twins.agree(n=4)
    twins.cached.detach()
    twins = Twins(linear(Deceptive), run, cache_dir=tmp_path, on_miss="eager")
    twins.agree(n=5)
    twins.agree(n=6, eager=True)
    assert "is not used" in warnings_logged()[0]


class Causal(nn.Conv3d):
    """Pads as Wan's VAE does. The frame before is passed in."""

    def forward(self, x, before):
        last = x[:, :, -2:]
        if last.shape[2] < 2:
            last = torch.cat([before[:, :, -1].unsqueeze(2), last], dim=2)
        both = torch.cat([before, x], dim=2)
        padded = nn.functional.pad(both, [1, 1, 1, 1, 2 - before.shape[2], 0])
        return super().forward(padded) + last.mean(2, keepdim=True)


@pytest.mark.skipif(IS_OLDEST_TORCH, reason="it gets an exact graph there")
def test_a_padded_video_gets_a_dynamic_graph(tmp_path):
    def run(module, height):
        return module(rand(2, 4, 1, height, 6), rand(2, 4, 1, height, 6).sin())

    twins = Twins(lambda: models.seeded(Causal, 0, 4, 4, 3), run, cache_dir=tmp_path, dynamic=True)
    twins.agree(height=5)
    twins.same_graph(height=9)
