"""State that goes into a graph and comes out, pure hooks, and text encoders."""

import pytest
import torch
import transformers
from torch import nn

import warmpipe
from support import models
from support.modules import Block, stack, stack_input
from support.twins import Twins, distance

pytestmark = [pytest.mark.compiles, pytest.mark.filterwarnings("ignore:.*weight_norm")]


class Table:
    rows = None

    def __call__(self, count):
        if self.rows is None:
            self.rows = [torch.arange(64.0).cos()]
        return self.rows[0][:count, None]


class Streaming(Block):
    """With a table that fills on first use, a normalized weight, and a cache of its caller's."""

    def __init__(self, _):
        super().__init__()
        self.table = Table()
        nn.utils.weight_norm(self.up)

    def forward(self, hidden, frames, counts):
        hidden = super().forward(hidden) * self.table(len(hidden))
        past = frames.pop() if len(frames) > 1 else 0
        frames[0], counts["calls"] = hidden[-2:], 1
        frames += [] if torch.is_tensor(past) else [hidden.mean()]
        return hidden + past


def test_state_is_left_as_eager_code_leaves_it(shared_cache):
    def run(module):
        counts = {}
        output = module(stack_input(), frames[module], counts)
        return output, [*frames[module]], counts, module.table.rows

    for policy in ("compile", "raise"):
        plain, module = stack(cls=Streaming), stack(cls=Streaming)
        frames = {plain: [None], module: [None]}
        cached = warmpipe.attach(module, cache_dir=shared_cache, on_miss=policy)
        with torch.no_grad():
            for _ in range(4):
                actual, expected = run(module), run(plain)
                torch.testing.assert_close(actual, expected)
                for each in (plain, module):
                    each.up.weight_g.mul_(1.5)
        assert (cached.stats.compiled_calls, cached.stats.eager_calls) == (4, 0)
        assert cached.report()[0].state == "whole"


class Causal(Block):
    """Keeps earlier frames in an attribute, and fills its caller's cache, which it returns."""

    def __init__(self, _):
        super().__init__()
        self.earlier = None

    def forward(self, hidden, cache):
        joined = torch.cat([hidden[:1] if self.earlier is None else self.earlier, hidden])
        del self.earlier
        self.earlier = joined[-1:].clone()
        output = super().forward(joined[1:] + joined[:-1]) + cache.keys[0].mean(0) + cache.fixed
        cache.keys[0][:5] = output.tanh()
        cache.values = output.sin()
        return output, cache


class Cache:
    def __init__(self):
        self.keys, self.values, self.fixed = [torch.zeros(8, 16)], None, torch.ones(()).expand(16)


def test_earlier_frames_and_a_cache_that_is_filled_in_place(shared_cache):
    for policy in ("compile", "raise"):
        plain, module, caches = stack(cls=Causal), stack(cls=Causal), (Cache(), Cache())
        cached = warmpipe.attach(module, cache_dir=shared_cache, on_miss=policy)
        keys = caches[0].keys[0]
        with torch.no_grad():
            for step in range(1, 5):
                actual, returned = module(stack_input() / step, caches[0])
                expected, _ = plain(stack_input() / step, caches[1])
                assert returned is caches[0] and returned.keys[0] is keys
                torch.testing.assert_close(
                    (actual, module.earlier, vars(returned)),
                    (expected, plain.earlier, vars(caches[1])),
                )
            assert (cached.stats.compiled_calls, cached.stats.eager_calls) == (4, 0)
            assert cached.stats.compiles + cached.stats.loads == 2
    returned.values = keys[:5]
    with torch.no_grad(), pytest.raises(warmpipe.CompileError, match="shares its memory"):
        module(stack_input(), returned)


@pytest.mark.wide
def test_the_kv_cache_of_flux_2(shared_cache):
    from diffusers.models.transformers import transformer_flux2 as flux2

    def make():
        sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 8}
        layers = {"num_layers": 1, "num_single_layers": 1, "axes_dims_rope": [4] * 4}
        model = models.seeded(flux2.Flux2Transformer2DModel, 0, in_channels=4, **sizes, **layers)
        model.transformer_blocks[0].attn.set_processor(flux2.Flux2KVAttnProcessor())
        single = model.single_transformer_blocks[0]
        single.attn.set_processor(flux2.Flux2KVParallelSelfAttnProcessor())
        return model

    def run(model, seed):
        def step(tokens, **options):
            hidden, text = torch.randn(1, tokens, 4), torch.randn(1, 3, 8)
            places = {"img_ids": torch.rand(tokens, 4), "txt_ids": torch.zeros(3, 4)}
            return model(hidden, text, torch.rand(1), **places, **options)

        torch.manual_seed(seed)
        cache = step(10, kv_cache_mode="extract", num_ref_tokens=4).kv_cache
        output = step(6, kv_cache_mode="cached", kv_cache=cache).sample
        return torch.cat([output.flatten(), cache.single_block_caches[0].k_ref.flatten()])

    twins = Twins(make, run, cache_dir=shared_cache)
    twins.other_graphs(2, seed=0)
    twins.same_graph(seed=1)
    assert twins.cached.report()[0].state == "whole"


class FirstFrameAlone(nn.Module):
    """Takes one frame, and after that only pairs, as a causal VAE with a stride in time does."""

    earlier = None

    def forward(self, frames):
        output = frames * 2 if self.earlier is None else frames.view(2, 16) + self.earlier
        self.earlier = frames[-1:].clone()
        return output


def test_a_call_that_cannot_follow_itself_gets_a_graph(shared_cache):
    twins = Twins(
        lambda: FirstFrameAlone().eval(), lambda m: m(stack_input(1)), cache_dir=shared_cache
    )
    twins.other_graphs()
    assert torch.equal(twins.target.earlier, twins.plain.earlier)


class Growing(nn.Module):
    seen = None

    def forward(self, hidden):
        self.seen = hidden * 2 if self.seen is None else torch.cat([self.seen, hidden])
        return hidden + 1


def test_a_module_whose_state_keeps_growing_gets_no_graph(tmp_path):
    module = Growing().eval()
    with pytest.raises(warmpipe.CompileError, match="side effect: it changes seen"):
        warmpipe.attach(module, cache_dir=tmp_path).warm(stack_input())
    assert module.seen is None


@pytest.mark.parametrize("frames", [1, pytest.param(4, marks=pytest.mark.wide)])
def test_a_video_vae_with_a_frame_cache(frames, shared_cache):
    def run(vae):
        latents = torch.randn(1, 4, frames, 4, 4, generator=torch.Generator().manual_seed(0))
        video = vae.decode(latents).sample
        return video if frames == 1 else vae.encode(video).latent_dist.mode()

    twins = Twins(models.wan_vae, run, cache_dir=shared_cache)
    twins.agree()
    twins.same_graph(moved=False)
    assert twins.cached.report()[0].state == "whole"


_SIZES = {"vocab_size": 54, "num_hidden_layers": 2, "hidden_size": 8, "intermediate_size": 8}
TEXT_ENCODERS = {
    "t5": lambda: transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=54, d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2)
    ),
    "qwen": lambda: transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(**_SIZES, num_attention_heads=2, num_key_value_heads=1, head_dim=4)
    ),
    "gemma": lambda: transformers.Gemma2Model(
        transformers.Gemma2Config(
            **_SIZES, num_attention_heads=2, num_key_value_heads=1, head_dim=4
        )
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        name if name == "qwen" else pytest.param(name, marks=pytest.mark.wide)
        for name in TEXT_ENCODERS
    ],
)
def test_a_text_encoder_follows_its_mask(name, shared_cache):
    def make():
        torch.manual_seed(0)
        return TEXT_ENCODERS[name]().eval()

    def run(model, length):
        mask = (torch.arange(6) < length).long()[None]
        output = model(torch.arange(6)[None], attention_mask=mask, output_hidden_states=True)
        caches = [value for value in output.values() if isinstance(value, transformers.Cache)]
        assert [cache.get_seq_length() for cache in caches] == ([] if name == "t5" else [6])
        return torch.cat([*output.hidden_states])

    twins = Twins(make, run, cache_dir=shared_cache)
    first = twins.agree(length=6)
    if transformers.__version__.startswith("4."):
        # These branch on their mask, and are served in parts, which get no mask if it is all ones.
        twins.agree(length=5)
    else:
        assert first.compiled_calls == 1
    twins.same_graph(length=3)


def test_all_components_with_clips_hidden_states(shared_cache):
    run = models.picture
    twins = Twins(models.sdxl, run, tolerance=0.01, cache_dir=shared_cache, components="all")
    twins.agree()
    assert {report.name: report.state for report in twins.cached.report()} == {
        **dict.fromkeys(("text_encoder", "text_encoder_2", "unet", "vae.decoder"), "whole"),
        "vae.encoder": "unused",
    }
    twins.cached.detach()
    run(twins.target)  # Now transformers has added its hooks.
    with warmpipe.attach(twins.target, cache_dir=shared_cache, components="all", on_miss="raise"):
        assert distance(run(twins.target), twins.output) < 0.01
