"""Builds for a range of video lengths, from a single file, and for several ranks."""

from operator import attrgetter
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

import warmpipe
from support import checkpoints, models, parallel, ranks, scripts
from support.keys import key_of
from support.schemas import validator
from support.versions import IS_OLDEST_DIFFUSERS
from warmpipe.errors import UsageError
from warmpipe.integrations import sizes
from warmpipe.integrations.origin import origin_of
from warmpipe.integrations.plan_terms import Split
from warmpipe.plan import job_options
from warmpipe.plan.job_options import expand
from warmpipe.plan.loading.pipelines import load_pipeline

needs_newer = pytest.mark.skipif(IS_OLDEST_DIFFUSERS, reason="diffusers is too old")


def source(**table):
    return expand({"device": "cpu", **table})[0].source


@pytest.mark.parametrize(
    "written", ["ulysses=2,ring=4", " Ring = 4  ulysses=2", {"ulysses_degree": 2, "ring": "4"}]
)
def test_a_layout_is_read_as_people_write_it(written):
    assert source(model="flux", parallel=written).parallel == Split(ulysses=2, ring=4)


def test_the_schema_has_every_key_of_a_plan():
    plans = validator("plan")
    keys = plans.schema["properties"]["build"]["items"]["properties"]
    assert {*keys} == {*job_options._readers(Path()), "call"}
    plans.validate({"build": [{"model": "flux", "parallel": str(Split(ulysses=2, ring=4))}]})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"parallel": 2}, "Write it like ulysses=2"),
        ({"parallel": "ring=2,ring=4"}, "Write it like ulysses=2"),
        ({"parallel": "ring=0"}, "from 1 to 256"),
        ({"parallel": "ring=64,ulysses=64"}, "more than 256 ranks"),
        ({"parallel": "ring=2,tensor=2"}, "Only ulysses and ring go together"),
        ({"parallel": "ranks=2"}, "for a factory"),
        ({"config": "acme/flux"}, "config is for a model that is a .safetensors file"),
        ({"model": "old.ckpt"}, "is a pickle"),
    ],
)
def test_a_bad_layout_or_file_is_refused(table, message):
    with pytest.raises(UsageError, match=message):
        source(**{"model": "flux", **table})


def test_a_single_file_has_the_key_of_its_architecture_in_a_folder(tmp_path):
    pipe = models.flux()
    pipe.save_pretrained(tmp_path / "flux")
    weights = {name: weight * 2 for name, weight in pipe.transformer.state_dict().items()}
    save_file(weights, file := tmp_path / "tuned.safetensors")
    in_folder = load_pipeline(source(model=str(tmp_path / "flux"))).transformer
    given = source(model=str(file), config=str(tmp_path / "flux"))
    for has_weights in (True, False):
        loaded = load_pipeline(given, weights=has_weights).transformer
        assert key_of(loaded).module == key_of(in_folder).module
        assert torch.equal(loaded.proj_out.weight, weights["proj_out.weight"]) == has_weights

    with pytest.raises(UsageError, match=r"can't tell which model .* --config"):
        load_pipeline(source(model=str(file)))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UsageError, match="damaged or incomplete"):
        load_pipeline(given)


def test_a_checkpoint_of_a_whole_pipeline_has_the_keys_of_a_folder(tmp_path):
    pipe, tuned = checkpoints.pipeline(seed=0), checkpoints.pipeline(seed=1)
    pipe.save_pretrained(tmp_path / "sd")
    checkpoints.save_as_one_file(tuned, file := tmp_path / "tuned.safetensors")
    in_folder = load_pipeline(source(model=str(tmp_path / "sd")))
    loaded = load_pipeline(source(model=str(file), config=str(tmp_path / "sd")))
    for part in map(attrgetter, ("unet", "vae.decoder")):
        torch.testing.assert_close(part(loaded).state_dict(), part(tuned).state_dict())
        assert key_of(part(loaded)).module == key_of(part(in_folder)).module
    assert origin_of(loaded.vae, None).name == "tuned.safetensors"


@needs_newer
def test_a_range_of_frames_is_one_of_latent_frames():
    pipe = models.wan()

    def needed(kind, module, *shape):
        key = key_of(module, torch.ones(shape))
        key = replace(key, model=replace(key.model, component=kind))
        return sizes.needed({"frames": range(17, 25, 2)}, pipe, key, is_whole=True)

    lengths = [9, 10, 11, 12]
    assert needed("transformer", pipe.transformer, 1, 4, 9, 8, 8) == {
        "hidden_states.shape[2]": lengths
    }
    assert needed("transformer", pipe.transformer, 1, 9, 4, 8, 8) == {
        "hidden_states.shape[1]": lengths
    }
    assert needed("vae.decoder", pipe.vae.decoder, 1, 4, 9, 8, 8) == {"x.shape[2]": lengths}
    assert needed("vae.decoder", pipe.vae.decoder, 1, 4, 1, 8, 8) == {}


VIDEO = """
    import diffusers
    from support import models, parallel
    call = parallel.pipeline("wan")[1]
    load = diffusers.WanPipeline.from_pretrained
    pipe, plain = (load("wan", text_encoder=None, tokenizer=None) for _ in range(2))
    cached = warmpipe.attach(pipe, on_miss="raise")
    calls = [call | {"num_frames": frames} for frames in (29, 121)]
    errors = [distance(models.picture(pipe, **c), models.picture(plain, **c)) for c in calls]
    report(cached, error=max(errors), states=[each.state for each in cached.report()])
"""


@needs_newer
@pytest.mark.wide
@pytest.mark.compiles
def test_one_build_serves_every_length_on_another_machine(tmp_path):
    models.wan().save_pretrained(tmp_path / "wan")
    job = "./wan", "--size", 16, "--no-guidance", "--shapes", f"prompt_embeds=1x8x{models.WIDTH}"
    call = "--arg", "num_inference_steps=2", "--arg", "num_frames=17", "--range", "frames=17:121:4"
    scripts.cachectl("build", *job, *call, "--cache-dir", "builder", cwd=tmp_path)
    scripts.cachectl("push", "./remote", "--cache-dir", "builder", cwd=tmp_path)
    scripts.cachectl("pull", "./remote", "--trust-unsigned", "--cache-dir", "node", cwd=tmp_path)
    ran = scripts.run(VIDEO, cwd=tmp_path, WARMPIPE_CACHE_DIR="node", **scripts.NO_COMPILER)
    assert (ran["states"], ran["eager_calls"]) == (["whole", "whole", "unused"], 0)
    assert ran["error"] < 1e-4
    assert len(warmpipe.Cache(tmp_path / "node").entries(filters=["component=transformer"])) == 1


@needs_newer
@pytest.mark.compiles
def test_one_process_builds_two_sizes_for_every_rank(tmp_path):
    parallel.pipeline("flux")[0].save_pretrained(tmp_path / "flux")
    shapes = f"prompt_embeds=1x8x{models.WIDTH}", f"pooled_prompt_embeds=1x{models.WIDTH}"
    job = [
        *("./flux", "--parallel", "ulysses=2", "--size", 16, "--size", 32, "--no-guidance"),
        *("--components", "transformer", "--shapes", shapes[0], "--shapes", shapes[1]),
        *("--arg", "num_inference_steps=2"),
    ]
    here = {"cwd": tmp_path, "WARMPIPE_CACHE_DIR": tmp_path / "cache"}
    assert "2 graphs ready, 2 compiled" in scripts.cachectl("build", *job, **here).stderr
    assert "2 graphs ready" in scripts.cachectl("check", *job, **here).stderr
    settings = {"WARMPIPE_CACHE_DIR": tmp_path / "cache", "WARMPIPE_ON_MISS": "raise"}
    for rank in ranks.launch(2, parallel.serve, "flux:ulysses", **settings, **scripts.NO_COMPILER):
        found = rank["flux:ulysses"]
        assert (found["compiled_calls"], found["loads"], found["error"] < 1e-5) == (2, 1, True)
