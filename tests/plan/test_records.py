"""A pipeline's calls are recorded, and `cachectl plan` turns them into a plan that makes them."""

import functools
import json
import logging
import shutil
import tomllib

import diffusers
import huggingface_hub
import pytest
import torch
from PIL import Image

import warmpipe
from support import models, scripts
from support.logs import end_logs, flush_logs
from support.schemas import validate_cache, validator
from warmpipe.integrations.diffusers_versions import dtype_argument
from warmpipe.integrations.origin import origin_of
from warmpipe.integrations.recording.setup import Setup
from warmpipe.plan import from_records
from warmpipe.plan.file import read_plan
from warmpipe.plan.job_options import expand
from warmpipe.plan.loading.pipelines import load_pipeline
from warmpipe.plan.pipeline_calls import call_arguments
from warmpipe.remote.sync import gathering
from warmpipe.remote.sync.commands import opener
from warmpipe.remote.trust.signing import Trust
from warmpipe.serving.calls import recording
from warmpipe.store import Store
from warmpipe.store.contents import recorded_calls
from warmpipe.store.contents.recorded_calls import RECORDS, RecordedCall

SECRET = "a picture of my secret"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a small pipeline, by its name."""

    @functools.cache
    def folder(name):
        getattr(models, name)().save_pretrained(path := tmp_path_factory.mktemp(name))
        return path

    return folder


@pytest.fixture
def load(saved):
    def loaded(name="stable_diffusion", cls=diffusers.DiffusionPipeline, dtype=None, **more):
        index = cls.load_config(saved(name))
        absent = {part: None for part, entry in index.items() if entry == [None, None]}
        pipe = cls.from_pretrained(saved(name), **absent | more | dtype_argument(dtype))
        pipe.set_progress_bar_config(disable=True)
        return pipe

    return loaded


@pytest.fixture
def cache(tmp_path, caplog):
    caplog.set_level(logging.ERROR, "warmpipe")
    return tmp_path / "cache"


def records_in(cache):
    return [*map(from_records.planned, RECORDS.total(Store(cache).tree))]


def graphs_asked(pipe, cache, call, **options):
    """The keys that a call asks for, less their revisions."""
    with warmpipe.attach(pipe, cache_dir=cache, on_miss="eager", **options):
        token = recording.requested.set(keys := {})
        call()
        recording.requested.reset(token)
    return {key.with_revision("").id for key in keys.values()}


def euler(pipe):
    pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config)


def cast(pipe):
    pipe.transformer.enable_layerwise_casting(storage_dtype=torch.float8_e4m3fn)


def cache_and_offload(pipe):
    pipe.transformer.enable_group_offload(torch.device("cpu"), num_blocks_per_group=2)
    pipe.transformer.enable_cache(diffusers.hooks.FirstBlockCacheConfig(threshold=0.3))


IMG2IMG = {"cls": diffusers.StableDiffusionImg2ImgPipeline}
FLUX = {"name": "flux"}


@pytest.mark.parametrize(
    ("loading", "change", "arguments", "options"),
    [
        (
            {},
            None,
            {"prompt": [SECRET] * 2, "num_images_per_prompt": 2, "width": 24, "height": 8},
            {},
        ),
        ({}, euler, {"guidance_scale": 0.0, "output_type": "latent"}, {"components": "all"}),
        ({"dtype": torch.bfloat16}, None, {"guidance_scale": 0.7}, {"channels_last": True}),
        (IMG2IMG, None, {"image": Image.new("RGB", (24, 16), "red"), "strength": 0.6}, {}),
        (IMG2IMG, None, {"image": [Image.new("RGB", (16, 8))] * 2, "prompt": ["a", "b"]}, {}),
        (FLUX, cast, models.embedded_prompt(), {"dynamic": {"batch": (1, 4)}}),
        (FLUX, cache_and_offload, models.embedded_prompt(), {}),
    ],
)
def test_a_plan_asks_for_the_graphs_of_the_recorded_call(
    loading, change, arguments, options, load, cache, tmp_path
):
    pipe = load(**loading)
    if change:
        change(pipe)
    call = functools.partial(models.picture, pipe, **arguments)
    with warmpipe.attach(pipe, cache_dir=cache, on_miss="eager", **options):
        call()
    (record,) = records_in(cache)
    assert record.obstacles == []
    (tmp_path / "plan.toml").write_text(text := from_records.plan_text([record]))
    validator("plan").validate(tomllib.loads(text))

    (job,) = read_plan(tmp_path / "plan.toml")
    other = load_pipeline(job.source)
    planned = functools.partial(other, **call_arguments(other, job), num_inference_steps=2)
    chosen = {name: getattr(job, name) for name in ("components", "channels_last", "dynamic")}
    asked = graphs_asked(pipe, tmp_path / "unused", call, **options)
    assert asked
    assert graphs_asked(other, tmp_path / "unused", planned, **chosen) == asked
    assert bool(job.source.step_cache) == bool(job.source.offload) == (change is cache_and_offload)


@pytest.mark.wide
def test_a_quantization_is_recorded(saved, cache):
    (job,) = expand({"model": str(saved("flux")), "quantization": "torchao-int8", "dtype": "bf16"})
    pipe = load_pipeline(job.source)
    text = {n: v.bfloat16() for n, v in models.embedded_prompt().items() if torch.is_tensor(v)}
    with warmpipe.attach(pipe, cache_dir=cache, on_miss="eager"):
        models.picture(pipe, **models.embedded_prompt() | text)
    (record,) = records_in(cache)
    assert (record.obstacles, record.build["quantization"]) == ([], "torchao-int8")


def circular(pipe):
    pipe.unet.conv_in.padding_mode = "circular"


@pytest.mark.parametrize(
    ("change", "arguments", "obstacle"),
    [
        (lambda pipe: pipe.load_lora_weights(models.lora(0)), {}, "its unet was changed after"),
        (lambda pipe: pipe.enable_freeu(0.9, 0.2, 1.2, 1.4), {}, "the b1 of up_blocks.0"),
        (
            lambda pipe: pipe.vae.enable_tiling(),
            {"width": 24, "height": 24},
            "the use_tiling of the model",
        ),
        (lambda pipe: pipe.enable_attention_slicing(), {}, "the processor of down_blocks.0"),
        (lambda pipe: pipe.unet.conv_in.register_forward_hook(lambda *_: None), {}, "the hooks of"),
        (circular, {}, "the padding_mode of conv_in"),
        (lambda pipe: setattr(pipe, "vae", models.vae(1)), {}, "its vae was not loaded with the"),
        (lambda pipe: None, {"cross_attention_kwargs": {}}, "cross_attention_kwargs is a dict"),
    ],
)
def test_a_call_that_a_plan_cannot_express_is_named(change, arguments, obstacle, load, cache):
    pipe = load()
    with warmpipe.attach(pipe, cache_dir=cache, on_miss="eager"):
        for _ in range(2):
            models.picture(pipe)
        change(pipe)
        models.picture(pipe, **arguments)
    plain, changed = records = records_in(cache)
    assert (plain.times, plain.obstacles, changed.times) == (2, [], 1)
    assert [obstacle in each for each in changed.obstacles] == [True]
    text = from_records.plan_text(records)
    assert obstacle in text
    assert tomllib.loads(text) == {"build": [plain.build]}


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
        with torch.autocast("cpu"):
            models.picture(pipe, output_type="latent")
    assert type(pipe).__call__ is original
    with warmpipe.attach(own, cache_dir=cache, on_miss="eager"):
        models.picture(own)
    flush_logs()

    done = scripts.cachectl("plan", "--cache-dir", cache)
    assert [table["size"] for table in tomllib.loads(done.stdout)["build"]] == ["24x16", "8x8"]
    assert "\n# 2 calls\n[[build]]\n" in done.stdout
    assert "switch autocast set to bfloat16" in done.stderr
    assert "1 call of a pipeline: it was not loaded by from_pretrained" in done.stderr
    assert done.stderr.endswith("Planned 3 of 5 recorded calls.\n")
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
    records.append(RecordedCall({"model": "x" * 3000}, [], [], 20))
    once = RECORDS.summed(records)
    assert [(each.build.get("batch"), each.times) for each in once] == [
        *((None, 20), (6, 6), (5, 5), (None, 4 + 3 + 2 + 1))
    ]
    assert "longer than 2000 bytes" in once[0].obstacles[0]
    assert [each.times for each in RECORDS.summed(once + once)] == [40, 12, 10, 20]


@pytest.mark.parametrize(
    ("build", "obstacles"),
    [
        ({"factory": "os:abort"}, []),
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
