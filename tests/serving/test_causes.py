"""A miss names its true cause, and `cachectl why` keeps it."""

import json
import shlex
import subprocess

import pytest
import torch
from msgspec.structs import replace
from peft import LoraConfig

import warmpipe
from support import models, scripts
from support.command import COMMAND, Cachectl
from support.graphs import copy_of_nets_graph
from support.logs import flush_logs
from support.modules import inputs, net
from support.schemas import validate_cache
from warmpipe.keys.manifest import Manifest
from warmpipe.store import Store

pytestmark = pytest.mark.compiles


@pytest.fixture
def graph(shared_cache, tmp_path):
    """The manifest of the one graph in `tmp_path`, which is that of `net()`."""
    return copy_of_nets_graph(shared_cache, tmp_path)


@pytest.fixture
def unet_graph(sd, tmp_path):
    """The same, for the UNet of `models.stable_diffusion()`."""
    warmpipe.save_pipe(sd.target, tmp_path)
    warmpipe.Cache(tmp_path).prune(filters=["component=vae*"])
    (manifest,) = Store(tmp_path).scan("")
    return manifest


def publish_changed(folder, manifest, to=None, **call):
    """Adds an entry whose key has another call. Its library is never run."""
    key = replace(manifest.key, call=replace(manifest.key.call, **call))
    blobs = Store(folder).read(manifest)
    return Store(to or folder).publish(
        Manifest.create(key, blobs, model="m", build_seconds=1), blobs
    )


def refusal_of(module, *args, **options):
    with (
        warmpipe.attach(module, on_miss="raise", **options),
        pytest.raises(warmpipe.ArtifactMismatch) as refusal,
        torch.no_grad(),
    ):
        module(*(args or inputs()))
    return str(refusal.value)


def test_without_peft_the_miss_names_peft_and_not_another_graphs_shape(unet_graph, tmp_path):
    tensors = unet_graph.key.call.tensors
    larger = replace(tensors["sample"], shape=[2, 4, 16, 16])
    publish_changed(tmp_path, unet_graph, tensors=tensors | {"sample": larger})
    models.unet().save_pretrained(tmp_path / "unet")
    script = """
        sys.modules["peft"] = None
        from diffusers import UNet2DConditionModel

        unet = UNet2DConditionModel.from_pretrained(sys.argv[1] + "/unet")
        warmpipe.attach(unet, cache_dir=sys.argv[1], on_miss="raise")
        arguments = torch.randn(2, 4, 8, 8), torch.tensor(500), torch.randn(2, 77, 8)
        try:
            with torch.no_grad():
                unet(*arguments, return_dict=False)
        except warmpipe.ArtifactMismatch as miss:
            report(miss=str(miss))
    """
    heading, cause, call, *_ = scripts.run(script, tmp_path)["miss"].splitlines()
    assert heading == f"refusing cached graph {unet_graph.id[:8]} for unet:"
    assert cause == "  peft is not installed here, but was at the build"
    assert call.startswith("The call has")
    (miss,) = Cachectl(tmp_path).json("why")
    assert (miss["reason"], miss["command"]) == ("peft is not installed", "pip install peft")


def test_a_graph_that_was_built_without_peft_says_so(graph, tmp_path):
    flag = ["==", "value of diffusers.utils:USE_PEFT_BACKEND", 0]
    publish_changed(tmp_path, graph, tmp_path / "other", conditions=[flag])
    message = refusal_of(net(), cache_dir=tmp_path / "other")
    assert "\n  peft is installed here, but was not at the build\n" in message


@pytest.mark.parametrize("place", ["cache", "remote"])
@pytest.mark.parametrize(
    ("reading", "line"),
    [
        ("environment variable GAIN", "the environment variable GAIN is not the same here as at"),
        ("value of json:__name__", "the value of json:__name__ is not the same here as at"),
        ("code of json:dumps", "the code of json:dumps is not the build's: it is patched"),
        ("code of no_such_package.layers:run", "no_such_package is not installed here"),
    ],
)
def test_a_reading_is_told_in_words(reading, line, place, graph, tmp_path):
    changed = publish_changed(tmp_path, graph, tmp_path / place, conditions=[["==", reading, 0]])
    remotes = {"remotes": [tmp_path / place], "trust_unsigned": True} if place == "remote" else {}
    message = refusal_of(net(), cache_dir=tmp_path / "cache", **remotes)
    assert message.startswith(f"refusing cached graph {changed.id[:8]} for Net:\n  {line}")


def test_a_lora_is_counted_as_a_lora(unet_graph, tmp_path):
    unet = models.unet()
    unet.add_adapter(LoraConfig(target_modules=["to_q"], r=4))
    with warmpipe.attach(unet.eval(), cache_dir=tmp_path, on_miss="eager"), torch.no_grad():
        unet(*models.unet_inputs(), return_dict=False)
    assert warmpipe.Cache(tmp_path).stats().miss_reasons == {"LoRA": 1}


@pytest.mark.parametrize("on_miss", ["compile", "background"])
def test_without_a_compiler_the_cause_comes_first(
    on_miss, graph, tmp_path, monkeypatch, warnings_logged
):
    monkeypatch.setenv("CXX", "/bin/false")
    module = net()
    with warmpipe.attach(module, cache_dir=tmp_path, on_miss=on_miss):
        module(*inputs(size=12))
    (warning,) = warnings_logged()
    heading, cause, compiler = warning.splitlines()
    assert heading == f"Net runs eagerly: refusing cached graph {graph.id[:8]} for Net:"
    assert cause == "  sample shape    cached [1, 3, 8, 8], requested [1, 3, 12, 12]"
    assert compiler.startswith("This machine can't build it: there is no working C++ compiler")


def test_messages_cite_the_entry_that_was_pulled_and_not_a_copy(graph, tmp_path):
    for revision in range(8):
        module = net()
        with warmpipe.attach(module, cache_dir=tmp_path, revision=f"r{revision}"):
            module(*inputs())
        assert graph.id[:8] in refusal_of(module, *inputs(size=12), cache_dir=tmp_path)
    with pytest.raises(warmpipe.ArtifactMismatch, match=graph.id[:8]):
        warmpipe.load_pipe(net().half(), tmp_path)
    Store(tmp_path).tree.blob(graph.blobs["package"].digest).unlink()
    warmpipe.attach(module, cache_dir=tmp_path, revision="r0", on_miss="raise")
    with pytest.raises(warmpipe.CacheMiss, match=f"damaged: entry {graph.id[:8]}"):
        module(*inputs())


def test_why_counts_equal_misses_and_keeps_no_path(graph, tmp_path):
    module = net()
    module.folder = str(tmp_path / "private")
    for _ in range(3):
        refusal_of(module, *inputs(size=12), cache_dir=tmp_path)
    flush_logs()
    cachectl = Cachectl(tmp_path)
    (miss,) = cachectl.json("why")
    assert (miss["times"], miss["nearest"], miss["reason"]) == (3, graph.id, "sample shape")
    assert [each["field"] for each in miss["differences"]] == ["sample shape", "folder"]
    assert "private" not in json.dumps(miss)
    assert "misses" in validate_cache(tmp_path)
    warmpipe.Cache(tmp_path).push(tmp_path / "remote")
    assert not (tmp_path / "remote/v1/misses").exists()


def test_the_command_that_why_gives_mends_a_pipelines_miss(shared_cache, tmp_path):
    models.ddpm().save_pretrained(tmp_path / "ddpm")
    pipe = type(models.ddpm()).from_pretrained(tmp_path / "ddpm")
    cache = tmp_path / "my cache"
    with warmpipe.attach(pipe, cache_dir=shared_cache) as cached:
        cached.warm(num_inference_steps=1)
        warmpipe.save_pipe(pipe, tmp_path / "remote")  # It spares the command a compile.
    warmpipe.attach(pipe, cache_dir=cache, on_miss="raise")
    with pytest.raises(warmpipe.CacheMiss):
        pipe(num_inference_steps=1)
    flush_logs()
    (miss,) = json.loads(scripts.cachectl("why", "--json", "--cache-dir", cache).stdout)
    function = f'cachectl() {{ {shlex.join(COMMAND)} "$@"; }}'
    variables = scripts.environment(WARMPIPE_REMOTES=tmp_path / "remote", WARMPIPE_TRUST_UNSIGNED=1)
    command = ["sh", "-c", f"{function}; {miss['command']}"]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True, timeout=600)
    pipe(num_inference_steps=1)


def test_time_is_saved_once_for_a_graph_and_never_for_one_that_was_built_here(graph, tmp_path):
    store = Store(tmp_path)
    slow = Manifest.create(graph.key, store.read(graph), model="net", build_seconds=1000)
    Store(tmp_path / "warm").publish(slow, store.read(graph))
    script = """
        from support.modules import inputs, net

        def serve(folder, size):
            for revision in "aab":
                module = net()
                with warmpipe.attach(module, cache_dir=folder, revision=revision):
                    module(*inputs(size=size))
            cache = warmpipe.Cache(folder)
            cache.load(cache.entries()[0].id, module)
            return cache.stats().seconds_saved

        report(warm=serve(sys.argv[1] + "/warm", 8), cold=serve(sys.argv[1] + "/cold", 4))
    """
    saved = scripts.run(script, tmp_path)
    assert (round(saved["warm"], -3), saved["cold"]) == (1000, 0)
