"""A pipeline's calls are recorded, and `cachectl plan` turns them into a plan that makes them."""

import json
import logging
import shutil
import tomllib

import diffusers
import huggingface_hub
import pytest
import torch

import warmpipe
from support import models, scripts
from support.logs import end_logs, flush_logs
from support.recording import check, records_in
from support.schemas import validate_cache
from warmpipe.integrations.origin import origin_of
from warmpipe.integrations.recording.setup import Setup
from warmpipe.keys.encoding import canonical
from warmpipe.plan import from_records, many_sizes
from warmpipe.plan.file import read_plan
from warmpipe.plan.job_options import expand
from warmpipe.plan.loading.pipelines import load_pipeline
from warmpipe.plan.pipeline_calls import call_arguments
from warmpipe.remote.sync import gathering
from warmpipe.remote.sync.commands import opener
from warmpipe.remote.trust.signing import Trust
from warmpipe.store.contents import recorded_calls, tallies
from warmpipe.store.contents.recorded_calls import RECORDS, RecordedCall

SECRET = "a picture of my secret"


@pytest.fixture
def cache(tmp_path, caplog):
    caplog.set_level(logging.ERROR, "warmpipe")
    return tmp_path / "cache"


IMG2IMG = {"cls": diffusers.StableDiffusionImg2ImgPipeline}


@pytest.mark.wide
def test_a_quantization_is_recorded(saved, cache, tmp_path):
    (job,) = expand({"model": str(saved("flux")), "quantization": "torchao-int8", "dtype": "bf16"})
    pipe = load_pipeline(job.source)
    text = {n: v.bfloat16() for n, v in models.embedded_prompt().items() if torch.is_tensor(v)}
    with warmpipe.attach(pipe, cache_dir=cache, on_miss="eager"):
        models.picture(pipe, **models.embedded_prompt() | text)
    (record,) = records_in(cache)
    assert (record.obstacles, record.build["quantization"]) == ([], "torchao-int8")
    assert check(from_records.plan_text([record]), tmp_path, weights=True) == (2, [])


def test_the_command_lists_the_most_used_first_and_no_value_of_a_user(load, cache):
    pipe, own = load(), models.ddpm()
    original = type(pipe).__call__
    with warmpipe.attach(pipe, cache_dir=cache, on_miss="raise"), pytest.raises(warmpipe.CacheMiss):
        models.picture(pipe, height=8, width=8)
    with warmpipe.attach(pipe, cache_dir=cache, on_miss="eager"):
        for seed in (424242, 434343):
            values = {"prompt": SECRET, "negative_prompt": SECRET, "guidance_scale": 4.25 + seed}
            models.picture(pipe, seed, height=16, width=24, **values)
        with pytest.raises(ValueError, match="divisible"):
            models.picture(pipe, height=3, width=3)
    assert type(pipe).__call__ is original
    with warmpipe.attach(own, cache_dir=cache, on_miss="eager"):
        models.picture(own)
    flush_logs()

    done = scripts.cachectl("plan", "--cache-dir", cache, status=1)
    assert [table["size"] for table in tomllib.loads(done.stdout)["build"]] == ["24x16", "8x8"]
    assert "\n# 2 calls\n[[build]]\n" in done.stdout
    assert "1 call of a pipeline: it was not loaded by from_pretrained" in done.stderr
    assert "Planned 3 of 4 recorded calls.\n" in done.stderr
    assert scripts.cachectl("plan", "--cache-dir", cache, "--partial").stdout == done.stdout
    written = "".join(path.read_text() for path in cache.rglob("*.json"))
    assert not any(value in written for value in ("secret", "42424", "43434", ".25"))
    assert {"records", "calls"} <= validate_cache(cache)
    assert (
        "no recorded call" in scripts.cachectl("plan", "--cache-dir", cache / "x", status=1).stderr
    )


def test_a_call_whose_shapes_follow_its_values_gets_a_dynamic_graph(load, cache, monkeypatch):
    pipe = load()
    encode = pipe.encode_prompt

    def unpadded(prompt, *args, **kwargs):
        return [each[:, : len(prompt)] for each in encode(prompt, *args, **kwargs)]

    monkeypatch.setattr(pipe, "encode_prompt", unpadded)
    with warmpipe.attach(pipe, cache_dir=cache, on_miss="eager"):
        models.picture(pipe, prompt="a cat")
        assert "dynamic" not in records_in(cache)[0].build
        models.picture(pipe, prompt="a longer cat")
    assert [(record.times, record.build["dynamic"]) for record in records_in(cache)] == [(2, True)]


def test_records_are_bounded_and_lose_no_count(monkeypatch):
    monkeypatch.setattr(recorded_calls, "MAX_RECORDS", 3)
    records = [RecordedCall({"model": "a/b", "batch": n}, [], [], n) for n in range(1, 7)]
    records.append(RecordedCall({"model": "x" * 70_000}, [], [], 20))
    once = RECORDS.summed(records)
    assert [(each.build.get("batch"), each.times) for each in once] == [
        *((None, 20), (6, 6), (5, 5), (4, 4), (None, 3 + 2 + 1))
    ]
    assert "longer than 64000 bytes" in once[0].obstacles[0]
    assert [each.times for each in RECORDS.summed(once + once)] == [40, 12, 10, 8, 12]


def test_large_records_still_fit_in_one_file():
    records = [RecordedCall({"model": "x" * 9000, "batch": n}, [], [], 1) for n in range(500)]
    summed = RECORDS.summed(records)
    assert len(canonical(summed)) < tallies.MAX_BYTES
    assert sum(each.times for each in summed) == 500


def test_of_too_many_needs_each_components_extremes_stay():
    needs = [f"unet(float32[1, {length}]) # 00000000" for length in range(1, 200)]
    needs.append("vae.decoder(float32[1, 50]) # 00000000")
    (summed,) = RECORDS.summed(RecordedCall({"model": "a/b"}, [], [], 1, [each]) for each in needs)
    assert len(summed.needs) == recorded_calls.MAX_NEEDS
    assert {needs[0], needs[-2], needs[-1]} <= {*summed.needs}
    assert from_records.planned(summed).obstacles  # Only a dynamic graph could serve the others.


def test_a_newly_popular_call_gets_in():
    total = [RecordedCall({"model": "old", "batch": n}, [], [], 50) for n in range(500)]
    for now in range(1, 201):
        new = RecordedCall({"model": "new"}, [], [], 1, last=now)
        rare = RecordedCall({"model": "rare", "batch": now}, [], [], 1, last=now)
        total = RECORDS.summed([*total, new, rare])
    assert (total[0].build, total[0].times) == ({"model": "new"}, 200)
    assert sum(each.times for each in total) == 500 * 50 + 400


def test_an_earlier_releases_record_is_planned_without_needs():
    row = {"build": {"model": "a/b", "batch": 2}, "obstacles": [], "shapes": [], "times": 3}
    (record,) = RECORDS.sum_of({"a.json": canonical({"counts": [row], "replaces": []})})
    text = from_records.plan_text([from_records.planned(record)])
    assert tomllib.loads(text) == {"build": [row["build"]]}
    assert "# 3 calls, with no needs that `build` could check" in text


def test_a_folder_is_relative_to_the_plan_or_is_given_once(tmp_path, monkeypatch):
    (tmp_path / "here/models/sd").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    paths = [str(tmp_path / "here/models/sd"), "/srv/a/sd", "/srv/b/sd", "/srv/a/sd", "acme/sd"]
    text = from_records.plan_text([RecordedCall({"model": path}, [], [], 1) for path in paths])
    assert text.count("/srv/a/sd") == 1 and str(tmp_path) not in text
    (tmp_path / "here/plan.toml").write_text(text)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").rename("there")
    found = [job.source.model for job in read_plan(tmp_path / "there/plan.toml")]
    assert found == [str(tmp_path / "there/models/sd"), *paths[1:]]


@pytest.mark.parametrize(
    ("sides", "dynamic"),
    [
        ([512, 576, 640, 768], None),
        ([512, 640, 768, 896, 1280], {"height": [512, 1280, 128]}),
        ([512, 520, 640, 768, 896], True),
    ],
)
@pytest.mark.parametrize("form", ["size", "picture"])
def test_many_sizes_become_one_dynamic_graph(sides, dynamic, form):
    def recorded(side):
        size = f"512x{side}"
        table = {"size": size} if form == "size" else {"call": {"image": f"blank {size}"}}
        needs = [f"unet(float32[{side}]) # 00000000"]
        return RecordedCall({"model": "a/b", **table}, [], [str(side)], 1, needs)

    joined = many_sizes.joined([*map(recorded, sides)])
    assert [each.build.get("dynamic") for each in joined] == ([dynamic] if dynamic else [None] * 4)
    assert (
        sum(len(each.needs) for each in joined) == sum(each.times for each in joined) == len(sides)
    )


@pytest.mark.parametrize(
    ("build", "obstacles"),
    [
        ({"factory": "os:abort"}, []),
        ({"model": "a/b", "prepare": "os:abort"}, []),
        ({"model": "a/b", "setup": ["unet.save_pretrained('x')"]}, []),
        ({"model": "a/b", "tensors": "/etc/passwd"}, []),
        ({"model": "a/b", "batch": None}, []),
        ({"model": "a/b", "batch": [1, 2]}, []),
        ({"model": "a/b", "size": "huge"}, []),
        ({"model": 'a\n[[build]]\nfactory = "os:abort"'}, ['x\n[[build]]\nfactory = "os:abort"']),
    ],
)
def test_a_forged_record_stays_a_comment(build, obstacles):
    record = from_records.planned(RecordedCall(build, obstacles, [], 1))
    assert record.obstacles
    assert tomllib.loads(from_records.plan_text([record])) == {}


def test_a_write_back_remote_gathers_the_records_of_a_fleet(load, tmp_path, monkeypatch):
    monkeypatch.setattr(gathering, "MAX_FILES", 2)
    remote, pipe = tmp_path / "remote", load("ddpm")
    options = {"on_miss": "eager", "write_back": remote, "trust_unsigned": True}

    def node(name, batch):
        end_logs()  # As in a new process.
        with warmpipe.attach(pipe, cache_dir=tmp_path / name, **options):
            for _ in range(3):
                models.picture(pipe, batch_size=batch)
                flush_logs()

    node("first", 1)
    node("second", 1)
    planned = scripts.cachectl("plan", "--remote", remote, "--trust-unsigned", "--json")
    (record,) = json.loads(planned.stdout)
    assert (record["times"], record["build"]["pipeline"]) == (6, "DDPMPipeline")
    node("third", 2)
    assert len([*remote.glob("v1/gathered/*")]) == 2
    gathered = gathering.read(opener(remote)(), Trust([], unsigned=True))
    assert [record.times for record in gathered.records] == [3, 3]


@pytest.mark.parametrize("is_downloaded", [True, False])
def test_only_a_model_from_the_hub_is_published_under_its_id(
    is_downloaded, saved, tmp_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    if is_downloaded:
        shutil.copytree(saved("ddpm"), f"hub/models--acme--ddpm/snapshots/{'a' * 40}")
        (tmp_path / "hub/models--acme--ddpm/refs").mkdir()
        (tmp_path / "hub/models--acme--ddpm/refs/main").write_text("a" * 40)
    else:
        shutil.copytree(saved("ddpm"), "acme/ddpm")
    options = {"cache_dir": tmp_path / "hub", "local_files_only": True}
    pipe = diffusers.DiffusionPipeline.from_pretrained("acme/ddpm", **options)
    unet = diffusers.UNet2DModel.from_pretrained("acme/ddpm", subfolder="unet", **options)
    monkeypatch.chdir(saved("ddpm"))  # From here, a relative path looks like a Hub id.
    setup = Setup(pipe, {pipe.unet}, channels_last=False)
    published = (setup.table | setup.published)["model"], origin_of(unet, "any").name
    assert published == (("acme/ddpm", "acme/ddpm") if is_downloaded else ("./ddpm", "ddpm"))


def test_recording_can_be_turned_off(load, cache, tmp_path, monkeypatch):
    pipe, options = load("ddpm"), {"write_back": tmp_path / "remote", "trust_unsigned": True}
    original = type(pipe).__call__
    monkeypatch.setenv("WARMPIPE_RECORD", "0")
    with warmpipe.attach(pipe, cache_dir=cache, on_miss="eager"):
        assert type(pipe).__call__ is original
        models.picture(pipe)
    flush_logs()
    assert [*tmp_path.iterdir()] == []

    # A node that builds still sees the calls, for its graphs' labels. Training mode builds nothing.
    pipe.unet.train()
    with warmpipe.attach(pipe, cache_dir=cache, on_miss="compile", **options):
        assert type(pipe).__call__ is not original
        models.picture(pipe)
    flush_logs()
    assert records_in(cache) == []
    assert [*tmp_path.glob("remote/v1/gathered/*")] == []

    monkeypatch.setenv("WARMPIPE_RECORD", "never")
    with pytest.raises(warmpipe.UsageError, match="WARMPIPE_RECORD is 'never'"):
        warmpipe.attach(pipe, cache_dir=cache)


@pytest.mark.parametrize("form", [str, lambda file: [str(file)], lambda file: {"name": str(file)}])
def test_no_file_that_a_record_names_is_opened(form, tmp_path):
    (file := tmp_path / "model.gguf").write_bytes(b"GGUF")
    record = RecordedCall({"model": "a/b", "quantization": form(file)}, [], [], 1)
    assert from_records.planned(record).obstacles == [
        "its record has a quantization that this release does not record"
    ]


@pytest.mark.parametrize("written", ["blank 24x16", " Blank\N{NO-BREAK SPACE}24 X 16"])
def test_a_blank_picture_of_a_given_size(written, load):
    pipe, table = load(**IMG2IMG), {"model": "a/b", "call": {"image": written}}
    assert call_arguments(pipe, expand(table)[0])["image"].size == (24, 16)
    with pytest.raises(warmpipe.UsageError, match="blank 640x480"):
        call_arguments(pipe, expand(table | {"call": {"image": f"{written}."}})[0])
