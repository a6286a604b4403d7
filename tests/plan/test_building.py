"""What a plan builds is what `attach` looks for."""

import functools
import json
import re
import signal

import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from safetensors.torch import save_file

import warmpipe
from support import in_parts, models, scripts
from support.logs import flush_logs
from support.twins import Twins
from warmpipe.integrations.diffusers_versions import dtype_argument
from warmpipe.integrations.origin import origin_of
from warmpipe.keys.manifest import Manifest
from warmpipe.plan import running
from warmpipe.plan.job_options import expand
from warmpipe.plan.loading.pipelines import load_pipeline
from warmpipe.store import Store


def build(cache, **table):
    return running.build(expand(table), cache, retry=False)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "table", "dtype", "arguments"),
    [
        ("stable_diffusion", {"size": "16x16"}, None, {"height": 16, "width": 16}),
        ("stable_diffusion", {"guidance": False}, None, {"guidance_scale": 0.0}),
        ("sdxl", {"dtype": "fp16"}, torch.float16, {}),
    ],
)
def test_a_users_script_finds_what_was_built(name, table, dtype, arguments, shared_cache, tmp_path):
    getattr(models, name)().save_pretrained(tmp_path)
    (outcome,) = build(shared_cache, model=str(tmp_path), device="cpu", **table)
    assert outcome.problems == []
    make = functools.partial(DiffusionPipeline.from_pretrained, tmp_path, **dtype_argument(dtype))
    twins = Twins(make, models.picture, tolerance=0.01, cache_dir=shared_cache, on_miss="raise")
    assert twins.agree(**arguments).loads == 2
    warmpipe.save_pipe(twins.target, tmp_path / "used")
    assert {e.id for e in warmpipe.Cache(tmp_path / "used").entries()} == outcome.entries.keys()


@pytest.mark.compiles
def test_a_slower_graph_passes_a_check_and_a_build_adds_the_faster(shared_cache, tmp_path):
    models.stable_diffusion().save_pretrained(tmp_path / "sd")
    table = {"model": str(tmp_path / "sd"), "device": "cpu", "components": ["vae.decoder"]}
    (faster,) = build(shared_cache, size="16x16", **table)[0].entries
    manifest, cache = Store(shared_cache).get(faster), tmp_path / "cache"
    blobs = Store(shared_cache).read(manifest)
    slower = Manifest.create(manifest.key.without_onednn(), blobs, model="sd", build_seconds=1)
    Store(cache).publish(slower, blobs)

    (checked,) = running.check(expand(table | {"size": "16x16"}), cache)
    assert ([*checked.entries], checked.problems) == ([slower.id], [])
    assert build(cache, size="16x16", **table)[0].compiled == {faster}
    assert {entry.id for entry in warmpipe.Cache(cache).entries()} == {slower.id, faster}


@pytest.mark.compiles
def test_a_build_says_that_it_walks_the_schedule(shared_cache, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("warmpipe.serving.misses.warmup._FIRST_NOTICE_SECONDS", 0)
    caplog.set_level("INFO", "warmpipe")
    models.stable_diffusion().save_pretrained(tmp_path)
    build(shared_cache, model=str(tmp_path), device="cpu", size="16x16")
    assert any(text.startswith("walking the schedule") for text in caplog.messages)


def test_a_model_from_a_folder_has_the_folders_name_and_the_dtype(tmp_path, monkeypatch):
    models.stable_diffusion().save_pretrained(tmp_path / "our-sd")
    models.unet().save_pretrained(tmp_path / "lone")
    monkeypatch.chdir(tmp_path / "our-sd")
    for path in (str(tmp_path / "our-sd/"), "."):
        pipe = load_pipeline(expand({"model": path, "dtype": "fp16", "device": "cpu"})[0].source)
        assert {origin_of(part, None, pipe).name for part in (pipe.unet, pipe.vae)} == {"our-sd"}
        assert pipe.unet.dtype == torch.float16
    assert origin_of(type(pipe.unet).from_pretrained("../lone"), None).name == "lone"
    assert origin_of(models.unet(), None).name == "UNet2DConditionModel"


@pytest.mark.wide
@pytest.mark.compiles
def test_a_factory_makes_the_pipeline(shared_cache):
    (outcome,) = build(shared_cache, factory="support.models:controlled", size="16x16")
    assert sorted(outcome.entries.values()) == ["controlnet", "unet", "vae.decoder"]
    twins = Twins(models.controlled, models.picture, cache_dir=shared_cache, on_miss="raise")
    twins.agree(image=Image.new("RGB", (16, 16), "red"), controlnet_conditioning_scale=0.3)


@pytest.mark.wide
@pytest.mark.compiles
def test_a_pipeline_in_parts_is_built_checked_and_served(shared_cache, tmp_path):
    text = {name: v for name, v in models.embedded_prompt().items() if torch.is_tensor(v)}
    save_file(text, tmp_path / "text.safetensors")
    job = "--factory", "support.in_parts:flux", "--components", "transformer", "--size", "16x16"
    job += "--offload", "group:blocks=2", "--tensors", tmp_path / "text.safetensors"
    job += "--arg", "num_inference_steps=2", "--device", "cpu", "--cache-dir", shared_cache
    built = json.loads(scripts.cachectl("build", *job, "--json").stdout)
    assert "transformer.FluxTransformerBlock" in [graph["component"] for graph in built["graphs"]]
    scripts.cachectl("check", *job, **scripts.NO_COMPILER)
    assert in_parts.flux_twins(in_parts.offload, shared_cache, on_miss="raise").agree().loads == 3


@pytest.mark.wide
@pytest.mark.compiles
def test_a_tuned_build_serves_every_mode(tmp_path):
    job = "--factory", "support.models:ddpm", "--arg", "num_inference_steps=2", "--device", "cpu"
    job += "--cache-dir", tmp_path
    scripts.cachectl("build", *job, "--mode", "max-autotune")
    assert [entry.mode for entry in warmpipe.Cache(tmp_path).entries()] == ["max-autotune"]
    for mode in ("max-autotune-no-cudagraphs", "default"):
        scripts.cachectl("check", *job, "--mode", mode, **scripts.NO_COMPILER)


def overlapping_workers(options, jobs):
    """Two workers that start at the second job, and each take one graph.

    The first is frozen with its lock until the other has one. In a race, either may build both.
    """
    variables = {"RANK": 1, "WARMPIPE_LOCK_LEASE": 3600}
    first = scripts.start_cachectl("build", *options, "-j", 1, **variables)
    scripts.await_line(first, "tracing")
    first.send_signal(signal.SIGSTOP)
    try:
        second = scripts.start_cachectl("build", *options, "-j", jobs, **variables)
        assert scripts.await_line(second, "tracing", "waiting") == "tracing unet\n"
    finally:
        first.send_signal(signal.SIGCONT)
    return first, second


@pytest.mark.compiles
@pytest.mark.parametrize("jobs", [2, pytest.param(1, marks=pytest.mark.wide)])
def test_workers_share_a_plan_and_check_is_the_gate(jobs, tmp_path, monkeypatch):
    models.ddpm().save_pretrained(tmp_path / "ddpm")
    plan, cache = tmp_path / "plan.toml", tmp_path / "cache"
    good = (
        '[[build]]\nmodel = "ddpm"\ndevice = "cpu"\nbatch = [1, 2]\ncall.num_inference_steps = 2\n'
    )
    plan.write_text(good + '[[build]]\nmodel = "./absent"\n')
    options = "--plan", plan, "--cache-dir", cache, "--json"

    workers = overlapping_workers(options, jobs)
    reports = [json.loads(worker.communicate(timeout=900)[0]) for worker in workers]
    assert [worker.returncode for worker in workers] == [1, 1]
    compiled = [
        graph["id"] for report in reports for graph in report["graphs"] if graph["compiled"]
    ]
    samples = {entry.id: entry.inputs["sample"] for entry in warmpipe.Cache(cache).entries()}
    assert sorted(compiled) == sorted(samples)
    assert [samples[each] for each in compiled] == ["float32 [2, 3, 8, 8]", "float32 [1, 3, 8, 8]"]
    for report in reports:
        assert sorted(graph["compiled"] for graph in report["graphs"]) == [False, True]
        assert ["no folder ./absent" in problem["message"] for problem in report["problems"]] == [
            True
        ]

    resumed = build(
        cache,
        model=str(tmp_path / "ddpm"),
        device="cpu",
        batch=[1, 2],
        call={"num_inference_steps": 2},
    )
    assert [(len(outcome.entries), outcome.compiled) for outcome in resumed] == [(1, set())] * 2
    make = functools.partial(DiffusionPipeline.from_pretrained, tmp_path / "ddpm")
    Twins(make, models.picture, cache_dir=cache, on_miss="raise").agree(batch_size=2)

    assert warmpipe.Cache(cache).stats().compiles == 2
    flush_logs()
    files = sorted(cache.rglob("*"))
    plan.write_text(good)
    assert json.loads(scripts.cachectl("check", *options, **scripts.NO_COMPILER).stdout)["ok"]
    plan.write_text(good.replace("[1, 2]", "[2, 3]"))
    gate = scripts.cachectl("check", *options, status=1)
    assert re.search(
        r"sample shape +cached \[[12], 3, 8, 8\], requested \[3, 3, 8, 8\]", gate.stderr
    )
    (problem,) = json.loads(gate.stdout)["problems"]
    assert problem["differences"][0]["requested"] == [3, 3, 8, 8]
    assert sorted(cache.rglob("*")) == files

    warmpipe.Cache(cache).push(remote := tmp_path / "remote")
    monkeypatch.setenv("WARMPIPE_REMOTES", str(remote))
    monkeypatch.setenv("WARMPIPE_TRUST_UNSIGNED", "1")
    other_revision = {"model": str(tmp_path / "ddpm"), "revision": "tuned", "device": "cpu"}
    jobs = expand(other_revision | {"batch": [1, 2], "call": {"num_inference_steps": 2}})
    for _ in range(2):  # First from the remote, and then from what that kept.
        checked = running.check(jobs, node := tmp_path / "node")
        assert {entry_id for each in checked for entry_id in each.entries} == {*samples}
        assert {entry.id for entry in warmpipe.Cache(node).entries()} == {*samples}
        monkeypatch.setenv("WARMPIPE_REMOTES", "")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_arrives_in_a_finalizer_still_ends_the_command(stop, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import signal, time\n"
        "class Garbage:\n"
        f"    def __del__(self): signal.raise_signal({stop:d})\n"
        "def load(): Garbage(); time.sleep(20)\n"
    )
    arguments = "--factory", "slow:load", "--cache-dir", tmp_path / "cache"
    scripts.cachectl("build", *arguments, cwd=tmp_path, status=128 + stop)


@pytest.mark.compiles
def test_ctrl_c_during_a_build_leaves_nothing_behind(tmp_path):
    places = {"WARMPIPE_CACHE_DIR": tmp_path / "cache", "WARMPIPE_TMPDIR": tmp_path / "tmp"}
    arguments = "--factory", "support.models:ddpm", "--arg", "num_inference_steps=2"
    with scripts.start_cachectl("build", *arguments, **places) as builder:
        scripts.await_line(builder, "compiling unet")
        builder.send_signal(signal.SIGINT)
        assert "Traceback" not in (log := builder.stderr.read())
    assert builder.returncode == 130, log
    assert [*(tmp_path / "tmp").iterdir(), *(tmp_path / "cache").glob("v1/tmp/*")] == []
    assert warmpipe.Cache(tmp_path / "cache").entries() == []


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"call": {"num_inference_step": 2}}, "Did you mean 'num_inference_steps'"),
        ({"call": {"num_inference_steps": "2"}}, "is the text '2'. Write it like 1000"),
        ({"scheduler": "DDIMSheduler"}, "Did you mean 'DDIMScheduler'"),
        ({"size": "64x64"}, "makes only 8x8 pictures"),
        ({"guidance": True}, "has no guidance"),
        ({"revision": "main"}, "has no parameter 'revision'"),
        ({"factory": "support.models:unet"}, "not a pipeline"),
        ({"factory": "support.absent:make"}, "No module named 'support.absent'"),
    ],
)
def test_a_job_that_cannot_run_says_why(table, message, tmp_path):
    (outcome,) = build(tmp_path, **{"factory": "support.models:ddpm", **table})
    assert [message in str(problem) for problem in outcome.problems] == [True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a MODEL"),
        (["acme/sd", "--size", "big"], "WIDTHxHEIGHT"),
        (["acme/sd", "--arg", "steps"], "NAME=VALUE"),
        (["--plan", "absent.toml"], "can't read the plan"),
        (["--plan", "plan.toml", "--dtype", "fp16"], "Move dtype into the plan"),
    ],
)
def test_wrong_usage(arguments, message):
    assert message in scripts.cachectl("build", *arguments, status=2).stderr
