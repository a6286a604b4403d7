"""diffusers' step caches skip the same steps, and the blocks that do run are compiled."""

import diffusers.hooks
import pytest
import torch

from support.in_parts import STEPS, assert_mostly_compiled, flux, flux_twins, run_flux
from support.twins import Twins, distance
from support.versions import IS_OLDEST_DIFFUSERS

pytestmark = pytest.mark.compiles

FOR_FLUX = {
    "first block": lambda pipe: diffusers.FirstBlockCacheConfig(threshold=0.5),
    "mag": lambda pipe: diffusers.hooks.MagCacheConfig(
        num_inference_steps=STEPS, mag_ratios=[1.0] * STEPS
    ),
    "pyramid": lambda pipe: diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        current_timestep_callback=lambda: pipe.current_timestep,
    ),
    "faster": lambda pipe: diffusers.FasterCacheConfig(
        is_guidance_distilled=True,
        attention_weight_callback=lambda _: 0.5,
        current_timestep_callback=lambda: pipe.current_timestep,
    ),
    "taylorseer": lambda pipe: diffusers.TaylorSeerCacheConfig(
        cache_interval=3, taylor_factors_dtype=torch.float32
    ),
}


def assert_same_steps_skipped(twins, run, uncached):
    """Skipping changes the result by far more than the twins differ."""
    twins.agree()
    twins.same_graph(seed=1)
    with torch.no_grad():
        assert_mostly_compiled(twins, run)
        skipping = run(twins.plain)
        assert 20 * distance(run(twins.target), skipping) < distance(run(uncached), skipping)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("first block", "mag") else pytest.param(name, marks=pytest.mark.wide)
        for name in FOR_FLUX
    ],
)
def test_a_step_cache_skips_the_same_steps(name, shared_cache):
    if IS_OLDEST_DIFFUSERS and name in ("mag", "taylorseer"):
        pytest.skip("this diffusers has no such cache")
    twins = flux_twins(lambda p: p.transformer.enable_cache(FOR_FLUX[name](p)), shared_cache)
    assert_same_steps_skipped(twins, run_flux, flux())


def with_cache(model, config):
    model.enable_cache(config)
    return model


@pytest.mark.wide
def test_sea_cache(shared_cache):
    def wan():
        torch.manual_seed(0)
        sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
        heads = {"num_attention_heads": 2, "attention_head_dim": 12, "rope_max_seq_len": 8}
        return diffusers.WanTransformer3DModel(num_layers=3, **sizes, **heads).eval()

    def run(model, seed=0):
        torch.manual_seed(seed)
        latents, text = torch.randn(1, 4, 2, 4, 4), torch.randn(1, 5, 8)
        for step in range(STEPS):
            sigma = 1 - step / STEPS
            with model.cache_context(
                "cond", step_index=step, sigma=sigma, num_inference_steps=STEPS
            ):
                latents = latents - model(latents, torch.tensor([1000 * sigma]), text)[0] / STEPS
        model._reset_stateful_cache()
        return latents

    config = diffusers.SeaCacheConfig(threshold=5.0)
    twins = Twins(lambda: with_cache(wan(), config), run, cache_dir=shared_cache)
    assert_same_steps_skipped(twins, run, wan())


@pytest.mark.wide
def test_text_kv_cache(shared_cache):
    def make():
        torch.manual_seed(0)
        sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 16}
        heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (8, 4, 4)}
        model = diffusers.NucleusMoEImageTransformer2DModel(
            num_layers=2, moe_enabled=False, capacity_factors=[8.0, 8.0], **sizes, **heads
        )
        return with_cache(model.eval(), diffusers.TextKVCacheConfig())

    def run(model, seed=0):
        torch.manual_seed(seed)
        latents, text = torch.randn(1, 16, 16), torch.randn(1, 8, 16)
        given = {"encoder_hidden_states": text, "img_shapes": [(1, 4, 4)]}
        with model.cache_context("cond"):
            for step in range(3):
                latents = model(latents, timestep=torch.tensor([step / 3]), **given)[0]
        model._reset_stateful_cache()
        return latents

    twins = Twins(make, run, cache_dir=shared_cache)
    twins.agree()
    twins.same_graph(seed=1)
    with torch.no_grad():
        assert_mostly_compiled(twins, run)
