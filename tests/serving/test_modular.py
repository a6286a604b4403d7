"""Modular pipelines get what classic ones do, also for components that arrive late."""

import shutil
import sys
import time
import tomllib

import diffusers
import pytest
import torch

import warmpipe
from support import models, modular, scripts
from support.hub import hub  # noqa: F401
from support.twins import Twins, distance
from warmpipe.plan import running
from warmpipe.plan.job_options import expand

pytestmark = [
    pytest.mark.compiles,
    pytest.mark.skipif(not hasattr(diffusers, "AnimaAutoBlocks"), reason="diffusers is too old"),
]

JOB = {"size": 16, "device": "cpu", "call": {"num_inference_steps": 2}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    modular.anima().save_pretrained(str(folder := tmp_path_factory.mktemp("modular") / "anima"))
    return folder


@pytest.fixture(scope="module")
def built(saved):
    """A cache with the denoiser's graph, built from a copy of the folder that has no weights."""
    configs = saved.with_name("configs")
    shutil.copytree(saved, configs, ignore=shutil.ignore_patterns("*.safetensors"))
    jobs = expand({"model": str(configs), "components": "transformer", **JOB})
    (result,) = running.build(jobs, cache := saved.with_name("cache"), retry=False, weights=False)
    assert (result.problems, len(result.compiled)) == ([], 1)
    return {"cache_dir": cache, "components": ["transformer"], "on_miss": "raise"}


def test_components_that_arrive_or_change_later_are_served(saved, built):
    pipe, plain = diffusers.ModularPipeline.from_pretrained(str(saved)), modular.load(saved)
    cached = warmpipe.attach(pipe, **built)
    pipe.load_components()
    cached.warm(**modular.CALL)
    for seed in (1, 2):
        before = cached.stats.compiled_calls
        assert distance(modular.picture(pipe), modular.picture(plain)) < 1e-4
        assert cached.stats.compiled_calls == before + 4
        for each in (pipe, plain):
            each.update_components(transformer=modular.transformer(seed))
    pipe.update_components(transformer=modular.transformer().double())
    with pytest.raises(warmpipe.ArtifactMismatch, match="weights dtype"):
        modular.picture(pipe)


def test_saved_graphs_serve_a_component_that_a_manager_shares(saved, built, tmp_path):
    pipe, manager = modular.load(saved), diffusers.ComponentsManager()
    with warmpipe.attach(pipe, **built):
        expected = modular.picture(pipe)
        warmpipe.save_pipe(pipe, tmp_path)
    manager.add("transformer", pipe.get_component_spec("transformer").load())
    other = diffusers.ModularPipeline.from_pretrained(str(saved), components_manager=manager)
    cached = warmpipe.load_pipe(other, tmp_path, components=["transformer"])
    other.update_components(transformer=manager.get_one(name="transformer"))
    other.load_components()
    assert torch.equal(modular.picture(other), expected)
    assert (cached.stats.compiled_calls, cached.stats.eager_calls) == (4, 0)


def test_graphs_are_fetched_when_a_component_arrives(saved, built, hub, tmp_path):  # noqa: F811
    with warmpipe.attach(pipe := modular.load(saved), **built) as cached:
        cached.warm(**modular.CALL)
        warmpipe.save_pipe(pipe, tmp_path / "saved")
    warmpipe.Cache(tmp_path / "saved").push(remote := "hf://acme/graphs")
    node, deadline = warmpipe.Cache(tmp_path / "node"), time.monotonic() + 30
    pipe = diffusers.ModularPipeline.from_pretrained(str(saved))
    with warmpipe.attach(pipe, cache_dir=node.dir, remotes=[remote], trust_unsigned=True):
        pipe.load_components()
        while not node.entries():
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_component_that_does_not_load_is_named(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "cut")
    (tmp_path / "cut/transformer/diffusion_pytorch_model.safetensors").write_bytes(b"cut")
    (result,) = running.check(expand({"model": str(tmp_path / "cut"), **JOB}), tmp_path / "cache")
    assert "transformer" in str(*result.problems)


@pytest.mark.wide
def test_a_guider_that_skips_layers(saved, shared_cache):
    twins = Twins(lambda: modular.load(saved), modular.picture, cache_dir=shared_cache)
    twins.agree()
    skipped = diffusers.LayerSkipConfig(indices=[0], fqn="transformer_blocks", skip_attention=False)
    guider = diffusers.AutoGuidance(guidance_scale=9.0, auto_guidance_config=skipped)
    twins.do(lambda pipe: pipe.update_components(guider=guider.new()))
    twins.agree()
    twins.same_graph(moved=False)


def test_the_hook_of_the_perturbed_attention_guider(shared_cache):
    def make():
        sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "cross_attention_dim": 16}
        cls = diffusers.PixArtTransformer2DModel
        model = models.seeded(cls, 0, sample_size=8, num_layers=1, caption_channels=16, **sizes)
        skips = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
        diffusers.apply_layer_skip(model, diffusers.LayerSkipConfig([0], **skips))
        return model

    given = torch.randn(1, 4, 8, 8), torch.randn(1, 7, 16), torch.tensor([500])
    sizes = {"resolution": None, "aspect_ratio": None}
    for on_miss in ("compile", "raise"):
        options = {"cache_dir": shared_cache, "on_miss": on_miss}
        Twins(make, lambda model: model(*given, added_cond_kwargs=sizes).sample, **options).agree()


@pytest.mark.wide
def test_from_an_unchanged_program_to_a_fresh_node(saved, tmp_path):
    served = f"modular.picture(modular.load({str(saved)!r}))"
    code = f"from support import modular; import sys, torch; torch.save({served}, sys.argv[1])"
    app = "run", "--", sys.executable, "-c", code

    def cachectl(cache, *words, **settings):
        return scripts.cachectl(*words, cwd=tmp_path, WARMPIPE_CACHE_DIR=cache, **settings)

    cachectl("old", *app, "eager.pt", WARMPIPE_ON_MISS="eager")
    (tmp_path / "plan.toml").write_text(plan := cachectl("old", "plan").stdout)
    assert tomllib.loads(plan)["build"][0]["pipeline"] == "AnimaModularPipeline"
    cachectl("builder", "build", "--plan", "plan.toml")
    cachectl("builder", "push", "./remote")
    cachectl("node", "pull", "./remote", "--trust-unsigned")
    cachectl("node", *app, "served.pt", WARMPIPE_ON_MISS="raise", **scripts.NO_COMPILER)
    assert distance(*(torch.load(tmp_path / f"{way}.pt") for way in ("served", "eager"))) < 1e-4
    node = warmpipe.Cache(tmp_path / "node")
    assert {(each.outcome, each.times) for each in node.stats().calls} == {
        ("compiled", 4),
        ("compiled", 1),
    }
    assert {entry.purpose for entry in node.entries()} == {"16x16 b1"}
