"""The main job: compile once, start warm in another process."""

import functools
import shutil

import pytest
import torch
from diffusers import DDPMPipeline
from PIL import Image

import warmpipe
from support import models, scripts
from support.modules import inputs, net
from support.repeats import blocks_spared
from support.twins import Twins, distance
from warmpipe.graph.call import Arguments
from warmpipe.graph.runtime.library import Library

pytestmark = pytest.mark.compiles


def test_real_model_starts_warm_with_no_compiler_from_any_folder(shared_cache, tmp_path, ddpm_name):
    make = functools.partial(DDPMPipeline.from_pretrained, ddpm_name)
    twins = Twins(make, models.picture, cache_dir=shared_cache)
    with blocks_spared() as spared:
        twins.other_graphs(1)
    assert 0 not in spared
    (entry,) = warmpipe.Cache(shared_cache).entries(filters=[f"model={ddpm_name}"])
    snapshot = str(twins.target.unet.config._name_or_path)
    assert (entry.model, entry.component) == (ddpm_name, "unet")
    assert f"snapshots/{entry.revision}" in snapshot
    assert entry.size_bytes < 5e6

    moved = shutil.copytree(snapshot, tmp_path / "elsewhere")
    inductor, temporary = tmp_path / "inductor", tmp_path / "tmp"
    inductor.mkdir()
    started = scripts.run(
        """
        from diffusers import DDPMPipeline
        from support.models import picture
        pipe = DDPMPipeline.from_pretrained(sys.argv[1])
        expected = picture(pipe)
        cached = warmpipe.attach(pipe, on_miss="raise")
        error = distance(picture(pipe), expected)
        report(cached, error=error, traced="warmpipe.graph.tracing.export" in sys.modules)
        """,
        moved,
        cwd=inductor,
        WARMPIPE_CACHE_DIR=shared_cache,
        WARMPIPE_TMPDIR=temporary,
        TORCHINDUCTOR_CACHE_DIR=inductor,
        PYTHONHASHSEED=1234,
        **scripts.NO_COMPILER,
    )
    assert (started["compiles"], started["loads"]) == (0, 1)
    assert (started["compiled_calls"], started["eager_calls"]) == (2, 0)
    assert started["error"] < 1e-4
    assert not started["traced"]
    assert started["seconds_saved"] > 0
    assert [*inductor.iterdir(), *temporary.iterdir()] == []


VIDEO = {"height": 8, "width": 8, "num_frames": 2}


@pytest.mark.parametrize(
    ("name", "arguments", "dtypes"),
    [
        ("sdxl", {}, {"unet": "float16", "vae.decoder": "float32"}),
        pytest.param(
            "stable_video_diffusion",
            VIDEO,
            {"unet": "float16", "vae.encoder": "float32", "vae.decoder": "float16"},
            marks=pytest.mark.wide,
        ),
    ],
)
def test_float16_pipeline_that_upcasts_its_vae_is_saved_and_loaded(
    name, arguments, dtypes, shared_cache, tmp_path
):
    image = {"image": Image.effect_mandelbrot((8, 8), (-2, -1, 1, 1), 9).convert("RGB")}
    run = functools.partial(models.picture, **arguments, **(image if arguments else {}))
    twins = Twins(getattr(models, name), run, tolerance=0.01, cache_dir=shared_cache)
    twins.other_graphs(len(dtypes), seed=0)
    twins.same_graph(seed=1)
    warmpipe.save_pipe(twins.target, tmp_path / "graphs")
    entries = warmpipe.Cache(tmp_path / "graphs").entries()
    assert {entry.component: entry.dtype for entry in entries} == dtypes
    assert all(entry.force_upcast for entry in entries if entry.component != "unet")
    files = sorted((tmp_path / "graphs").rglob("*"))

    loaded = scripts.run(
        f"""
        from PIL import Image
        from support import models
        arguments = {arguments}
        if arguments:
            arguments["image"] = Image.new("RGB", (8, 8), "red")
        pipe = models.{name}()
        expected = [models.picture(pipe, seed, **arguments) for seed in (2, 3)]
        cached = warmpipe.load_pipe(pipe, sys.argv[1])
        actual = [models.picture(pipe, seed, **arguments) for seed in (2, 3)]
        report(cached, error=max(map(distance, actual, expected)), vae=str(pipe.vae.dtype))
        """,
        tmp_path / "graphs",
        **scripts.NO_COMPILER,
    )
    assert (loaded["loads"], loaded["eager_calls"], loaded["compiles"]) == (len(dtypes), 0, 0)
    assert loaded["compiled_calls"] == twins.cached.stats.compiled_calls
    assert loaded["error"] < 0.01
    assert loaded["vae"] == "torch.float16"
    assert sorted((tmp_path / "graphs").rglob("*")) == files


@pytest.mark.wide
def test_float16_channels_last_unet_with_a_patched_forward(tmp_path):
    def make(dtype):
        unet = models.unet().to(dtype).to(memory_format=torch.channels_last)
        unet.forward = functools.partial(unet.forward, return_dict=False)
        return unet

    def run(unet):
        sample, _, text = (tensor.to(unet.dtype) for tensor in models.unet_inputs())
        sample = sample.to(memory_format=torch.channels_last)
        with torch.inference_mode():
            (output,) = unet(sample, torch.tensor([999.0], dtype=unet.dtype), text)
        return output

    twins = Twins(lambda: make(torch.float16), run, tolerance=0.01, cache_dir=tmp_path)
    assert twins.agree().compiles == 1
    cache = warmpipe.Cache(tmp_path)
    with pytest.raises(
        warmpipe.ArtifactMismatch, match=r"weights dtype +cached float16, requested float32"
    ) as refusal:
        cache.load(cache.entries()[0].id, make(torch.float32))
    assert refusal.value.differences == [("weights dtype", "float16", "float32")]


def test_another_revision_with_other_weights_compiles_nothing(shared_cache, tmp_path, monkeypatch):
    first = Twins(models.stable_diffusion, models.picture, cache_dir=shared_cache, revision="one")
    first.agree()
    warmpipe.save_pipe(first.target, tmp_path)
    monkeypatch.setenv("CXX", "/bin/false")

    make = functools.partial(models.stable_diffusion, seed=1)
    with pytest.raises(warmpipe.ArtifactMismatch, match=r"revision +cached one, requested two"):
        alone = warmpipe.attach(
            make(), cache_dir=tmp_path, revision="two", share_revisions=False, on_miss="raise"
        )
        alone.warm("a cat")
    second = Twins(make, models.picture, cache_dir=tmp_path, revision="two", on_miss="raise")
    second.output = first.output
    assert second.agree().loads == 2
    entries = warmpipe.Cache(tmp_path).entries()
    assert sorted(entry.revision for entry in entries) == ["one", "one", "two", "two"]
    assert len(list(tmp_path.glob("v1/blobs/*/*"))) == 6


def test_a_component_alone_finds_its_pipelines_graphs(shared_cache):
    Twins(models.stable_diffusion, models.picture, cache_dir=shared_cache).agree()
    pipe = models.stable_diffusion()
    expected = models.picture(pipe)
    alone = [
        warmpipe.attach(part, cache_dir=shared_cache, on_miss="raise")
        for part in (pipe.unet, pipe.vae)
    ]
    assert distance(models.picture(pipe), expected) < 1e-4
    assert [cached.stats.compiled_calls for cached in alone] == [2, 1]


def test_warm_follows_the_schedule_and_leaves_random_state_alone(shared_cache):
    def end_guidance_late(pipe, step, timestep, tensors):
        if step == 40:
            pipe._guidance_scale = 1.0
            tensors["prompt_embeds"] = tensors["prompt_embeds"][-1:]
        return tensors

    pipe = models.stable_diffusion()
    cached = warmpipe.attach(pipe, cache_dir=shared_cache)
    generator = torch.Generator().manual_seed(3)
    states = generator.get_state(), torch.get_rng_state()
    late = {
        "callback_on_step_end": end_guidance_late,
        "callback_on_step_end_tensor_inputs": ["prompt_embeds"],
    }
    cached.warm("a cat", num_inference_steps=50, generator=generator, **late)
    stats = cached.stats
    assert (stats.compiles + stats.loads, stats.compiled_calls, stats.eager_calls) == (3, 3, 0)
    cached.warm("a cat", num_inference_steps=2)
    assert torch.equal(generator.get_state(), states[0])
    assert torch.equal(torch.get_rng_state(), states[1])


def test_load_pipe_refuses_at_once_and_judges_the_vae_when_it_is_called(shared_cache, tmp_path):
    twins = Twins(models.stable_diffusion, models.picture, cache_dir=shared_cache)
    twins.agree()
    warmpipe.save_pipe(twins.target, tmp_path)

    half = models.stable_diffusion().to(torch.float16, silence_dtype_warnings=True)
    with pytest.raises(warmpipe.ArtifactMismatch, match="weights dtype"):
        warmpipe.load_pipe(half, tmp_path)
    assert "forward" not in vars(half.unet)
    with pytest.raises(warmpipe.CacheMiss, match="holds no graph for unet"):
        warmpipe.load_pipe(models.ddpm(), tmp_path)

    pipe = models.stable_diffusion()
    pipe.vae.decoder.conv_in.padding_mode = "circular"
    with (
        warmpipe.load_pipe(pipe, tmp_path) as cached,
        pytest.raises(warmpipe.ArtifactMismatch) as refusal,
    ):
        cached.warm("a cat")
    assert refusal.value.differences == [("conv_in.padding_mode", "zeros", "circular")]
    with warmpipe.load_pipe(pipe, tmp_path, on_miss="eager") as cached:
        models.picture(pipe)
    stats = cached.stats
    assert (stats.compiled_calls, stats.eager_calls, stats.refusals) == (2, 1, 1)


def test_a_build_runs_the_model_no_more_often_than_its_checks_need(tmp_path, monkeypatch):
    runs, run_eagerly, run_graph = [], Arguments.pass_to, Library.__call__

    def eager(arguments, forward):
        if not torch.compiler.is_exporting():
            runs.append("real" if forward.__self__ is twins.target else "copy")
        return run_eagerly(arguments, forward)

    def runs_of(**arguments):
        runs.clear()
        twins.agree(**arguments)
        return runs

    monkeypatch.setattr(Arguments, "pass_to", eager)
    monkeypatch.setattr(Library, "__call__", lambda *a: runs.append("graph") or run_graph(*a))
    # It would run at the edges of the range too.
    monkeypatch.setattr("warmpipe.graph.comparison.edges.Edges.trials", lambda _: [])
    twins = Twins(net, lambda m, **at: m(*inputs(2, **at)), cache_dir=tmp_path, dynamic=True)
    # The trial and the other timestep; then the real call and made-up values, on both sides.
    assert runs_of(timestep=5) == ["copy", "copy", "real", "copy", "graph", "graph"]
    assert runs_of(timestep=9) == ["graph"]
    assert runs_of(size=12) == ["real", "graph"]
