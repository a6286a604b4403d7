"""A miss whose traced program has a library already, under another key."""

import json
import sys

import diffusers
import pytest
import torch
from msgspec.structs import replace

import warmpipe
from support import models, scripts
from support.graphs import copy_of_nets_graph
from support.hub import hub  # noqa: F401
from support.modules import Net, inputs, net
from support.sites import minio, only, site  # noqa: F401
from support.twins import Twins
from warmpipe.keys import package
from warmpipe.keys.manifest import Manifest
from warmpipe.remote.trust import signing_keys
from warmpipe.store import Store

pytestmark = pytest.mark.compiles

RELEASES = ("0.43.0", "0.44.0")


def run(module):
    return module(*inputs())


def relabelled():
    """It has another key than `net()`, and the same program."""
    module = net()
    module.note = "no code reads this"
    return module


def padded():
    """It has another program."""
    module = net()
    module.conv.padding_mode = "reflect"
    return module


@pytest.fixture
def cache(shared_cache, tmp_path, monkeypatch):
    """Holds the graph of `net()`. From here on, there is no compiler."""
    copy_of_nets_graph(shared_cache, tmp_path / "cache")
    monkeypatch.setenv("CXX", "/bin/false")
    return warmpipe.Cache(tmp_path / "cache")


def only_entry(cache):
    store = Store(cache.dir)
    (manifest,) = store.scan("")
    return manifest, store.read(manifest)


def rewrite(cache, key, blobs, program):
    cache.prune(all=True)
    manifest = Manifest.create(key, blobs, model="net", build_seconds=1, program=program)
    Store(cache.dir).publish(manifest, blobs)


def forbid_tracing(monkeypatch):
    monkeypatch.setattr(torch.export, "export", lambda *_, **__: pytest.fail("it traced"))


def test_an_equal_program_takes_the_library_and_is_then_a_plain_hit(
    cache, monkeypatch, warnings_logged
):
    rise = Twins(relabelled, run, cache_dir=cache.dir).agree()
    assert (rise.compiles, rise.reuses, rise.loads) == (0, 1, 1)
    first, second = Store(cache.dir).scan("")
    assert first.blobs["package"] == second.blobs["package"]
    assert first.key.module != second.key.module
    assert {entry.model for entry in cache.entries()} == {"Net"}
    assert (cache.stats().compiles, warnings_logged()) == (0, [])

    forbid_tracing(monkeypatch)
    rise = Twins(relabelled, run, cache_dir=cache.dir, on_miss="raise").agree()
    assert (rise.reuses, rise.loads) == (0, 1)


def test_a_background_build_reuses_too(cache):
    twins = Twins(relabelled, run, cache_dir=cache.dir, on_miss="background")
    twins.agree(eager=True)
    assert twins.cached.wait()
    twins.agree(moved=False)
    assert twins.cached.stats.reuses == 1


def test_a_copy_under_another_revision_offers_the_library_too(cache):
    (original,) = cache.entries()
    Twins(lambda: net(seed=1), run, cache_dir=cache.dir, revision="other").agree()
    cache.remove(original.id)
    assert Twins(relabelled, run, cache_dir=cache.dir).agree().reuses == 1


def test_another_program_needs_the_compiler(cache, warnings_logged):
    assert Twins(padded, run, cache_dir=cache.dir).agree(eager=True).reuses == 0
    (warning,) = warnings_logged()
    assert "padding_mode" in warning and "This machine can't build it" in warning


def test_without_a_library_to_reuse_or_a_compiler_nothing_is_traced(cache, monkeypatch):
    forbid_tracing(monkeypatch)
    Twins(net, lambda module: module(*inputs(batch=2)), cache_dir=cache.dir).agree(eager=True)
    manifest, blobs = only_entry(cache)
    rewrite(cache, manifest.key, blobs, None)
    Twins(relabelled, run, cache_dir=cache.dir).agree(eager=True)


def test_a_node_that_may_not_build_does_not_trace_and_says_what_would_help(cache, monkeypatch):
    forbid_tracing(monkeypatch)
    warmpipe.attach(module := relabelled(), cache_dir=cache.dir, on_miss="raise")
    with pytest.raises(warmpipe.ArtifactMismatch, match=r"(?s)needs no compiler.*cachectl build"):
        run(module)
    with pytest.raises(warmpipe.ArtifactMismatch) as refusal:
        module(*inputs(batch=2))
    assert "compiler" not in str(refusal.value)


def test_a_label_can_not_pass_off_another_programs_library(cache):
    """Labels are not signed. This library is too close to the right one for any comparison."""
    manifest, blobs = only_entry(cache)
    members = package.unpack(blobs["package"])
    (name,) = (name for name in members if name.endswith("origin.json"))
    origin = json.loads(members[name])
    members[name] = json.dumps(origin | {"program": origin["program"][:-8] + "0" * 8}).encode()
    rewrite(cache, manifest.key, blobs | {"package": package.pack(members)}, origin["program"])
    assert Twins(relabelled, run, cache_dir=cache.dir).agree(eager=True).reuses == 0


@pytest.mark.parametrize(("libc", "reuses"), [("glibc 2.1", 1), ("glibc 99.0", 0)])
def test_the_library_must_run_on_this_machine(libc, reuses, cache):
    manifest, blobs = only_entry(cache)
    key = replace(manifest.key, machine=replace(manifest.key.machine, libc=libc))
    rewrite(cache, key, blobs, manifest.program_hint)
    assert Twins(relabelled, run, cache_dir=cache.dir).agree(eager=not reuses).reuses == reuses
    assert {each.key.machine.libc for each in Store(cache.dir).scan("")} == {libc}


def test_a_reused_library_is_compared_and_gives_way_if_it_is_wrong(cache, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX")
    manifest, blobs = only_entry(cache)
    other = warmpipe.Cache(tmp_path / "other")
    other.compile(padded(), inputs())
    right, wrong = package.unpack(blobs["package"]), package.unpack(only_entry(other)[1]["package"])
    wrong |= {name: data for name, data in right.items() if name.endswith("origin.json")}
    rewrite(cache, manifest.key, blobs | {"package": package.pack(wrong)}, manifest.program_hint)
    rise = Twins(relabelled, run, cache_dir=cache.dir).agree()
    assert (rise.compiles, rise.reuses) == (1, 0)


@only("folder", "hub")
def test_a_remotes_library_is_reused_only_if_it_is_trusted(site, cache, tmp_path):  # noqa: F811
    for name in ("team", "stranger"):
        signing_keys.generate(tmp_path / name)
    cache.push(site.address, sign_key=tmp_path / "team")
    for name, reuses in ("stranger", 0), ("team", 1):
        node = warmpipe.Cache(tmp_path / f"node of {name}")
        remote = {"remotes": [site.address], "trust_keys": [tmp_path / f"{name}.pub"]}
        twins = Twins(relabelled, run, cache_dir=node.dir, **remote)
        assert twins.agree(eager=not reuses).reuses == reuses


def test_code_that_was_rewritten(cache):
    def forward(self, sample, timestep, scale=1.0):
        mixed = torch.add(torch.mul(self.conv(sample), self.mix), self.offset)
        return mixed * self.gain * scale + torch.sin(timestep.float() / 7)

    rewritten = type("Net", (Net,), {"forward": forward})
    assert Twins(lambda: net(cls=rewritten), run, cache_dir=cache.dir).agree().reuses == 1


def test_a_config_that_was_saved_again(tmp_path):
    """A default that is a tuple becomes a list."""
    cls, sizes = (
        diffusers.FluxTransformer2DModel,
        [(1, 16, 4), (1, 7, 16), (1, 8), 1, (16, 3), (7, 3)],
    )
    config = {"in_channels": 4, "num_layers": 0, "num_single_layers": 1, "num_attention_heads": 1}
    config |= {"joint_attention_dim": 16, "pooled_projection_dim": 8}
    given = [torch.rand(size) for size in sizes]
    for more, counts in ({}, (1, 0)), ({"axes_dims_rope": [16, 56, 56]}, (0, 1)):
        twins = Twins(
            lambda more=more: models.seeded(cls, 0, **config, **more),
            lambda model: model(*given).sample,
            cache_dir=tmp_path,
        )
        rise = twins.agree()
        assert (rise.compiles, rise.reuses) == counts


@pytest.mark.parametrize("difference", ["no peft", "a library outside site-packages"])
def test_a_server_that_is_installed_otherwise(difference, shared_cache, tmp_path):
    code = """
        if sys.argv[1] == "no peft":
            sys.modules["peft"] = None
        from diffusers import UNet2DConditionModel
        from support.twins import Twins
        given = torch.randn(2, 4, 8, 8), torch.tensor(500), torch.randn(2, 77, 8)
        load = lambda: UNet2DConditionModel.from_pretrained("unet")
        twins = Twins(load, lambda unet: unet(*given).sample, cache_dir="cache")
        twins.agree()
        report(twins.cached, state=twins.cached.report()[0].state)
    """
    store, unet = Store(shared_cache), models.unet()
    unet.save_pretrained(tmp_path / "unet")
    unet = type(unet).from_pretrained(tmp_path / "unet")
    built = store.get(warmpipe.Cache(shared_cache).compile(unet, models.unet_inputs()).id)
    Store(tmp_path / "cache").publish(built, store.read(built))
    (tmp_path / "vendor").mkdir()
    if difference != "no peft":
        home = sys.modules["huggingface_hub"].__path__[0]
        (tmp_path / "vendor/huggingface_hub").symlink_to(home)
    path = f"{tmp_path / 'vendor'}:{scripts.environment()['PYTHONPATH']}"
    found = scripts.run(code, difference, cwd=tmp_path, PYTHONPATH=path, **scripts.NO_COMPILER)
    assert (found["state"], found["loads"]) == ("whole", 1)
    assert found["reuses"] == (difference == "no peft")


@pytest.mark.wide
def test_a_pipeline_outlives_an_upgrade_of_diffusers(tmp_path):
    """It installs two real releases. The second builder and the node have no compiler."""
    old, new = (scripts.with_packages(tmp_path / v, f"diffusers=={v}") for v in RELEASES)
    models.stable_diffusion().save_pretrained(model := tmp_path / "model")
    build = "build", model, "--size", "16x16", "--cache-dir", tmp_path / "cache"
    assert "2 graphs ready, 2 compiled\n" in scripts.cachectl(*build, **old).stderr
    rebuilt = scripts.cachectl(*build, **new, **scripts.NO_COMPILER)
    assert "2 graphs ready, 0 compiled, 2 reused\n" in rebuilt.stderr
    assert rebuilt.stdout.count(" reused ") == 2

    code = """
        import diffusers
        from support.twins import Twins

        def picture(pipe):
            options = {"width": 16, "height": 16, "num_inference_steps": 3, "output_type": "pt"}
            return pipe("a cat", generator=torch.Generator().manual_seed(0), **options).images

        load = lambda: diffusers.DiffusionPipeline.from_pretrained(sys.argv[1])
        twins = Twins(load, picture, cache_dir=sys.argv[2], on_miss="raise")
        twins.agree()
        report(twins.cached, version=diffusers.__version__)
    """
    served = scripts.run(code, model, tmp_path / "cache", **new, **scripts.NO_COMPILER)
    assert (served["version"], served["loads"], served["reuses"]) == (RELEASES[1], 2, 0)
