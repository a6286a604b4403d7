"""A node that can't write to its cache compares a graph that was built without weights once."""

import errno
import json
import os

import pytest
import torch
from diffusers import DiffusionPipeline

import warmpipe
from support import models, scripts
from support.folders import snapshot
from support.forks import failing
from support.graphs import copy_of_nets_graph
from support.modules import inputs, net
from warmpipe.graph.runtime import library
from warmpipe.keys.manifest import Manifest
from warmpipe.store import Store, files

pytestmark = pytest.mark.compiles


@pytest.fixture
def build(shared_cache, tmp_path):
    manifest = copy_of_nets_graph(shared_cache, tmp_path / "source")
    blobs = Store(tmp_path / "source").read(manifest)
    interface = json.loads(blobs["interface"]) | {"built_without_weights": True}

    def build(indent=None):
        """Fills the cache as `--no-weights` does. Another indent stands for another build."""
        blobs["interface"] = json.dumps(interface, indent=indent).encode()
        key = manifest.key.with_revision("no-weights")
        marked = Manifest.create(key, blobs, model="Net", build_seconds=1)
        Store(tmp_path / "cache").publish(marked, blobs, replace=True)
        return tmp_path / "cache"

    return build


@pytest.fixture
def cache(build, new_machine):
    new_machine()
    return build()


@pytest.fixture
def new_machine(monkeypatch, tmp_path_factory):
    """Starts an empty temporary folder, and returns the place for its notes."""

    def new_machine():
        monkeypatch.setenv("WARMPIPE_TMPDIR", str(folder := tmp_path_factory.mktemp("machine")))
        return folder / f"warmpipe-compared-{os.getuid()}"

    return new_machine


def start(folder, seed=1, attach=warmpipe.load_pipe):
    """Serves two calls as a new process would, and returns how many were compared."""
    with attach(module := net(seed), folder) as cached, torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(module(*inputs()), net(seed)(*inputs()))
    assert cached.stats.compiled_calls == 2
    return cached.stats.checks


def attached(module, folder):
    return warmpipe.attach(module, cache_dir=folder, on_miss="raise")


def test_on_a_read_only_mount(cache, monkeypatch):
    monkeypatch.setattr(files, "write", failing(errno.EROFS))
    assert [start(cache, attach=attached) for _ in range(2)] == [1, 0]


def test_other_weights_or_another_build_are_compared_again(cache, build):
    before = snapshot(cache)
    assert [start(cache, seed) for seed in (1, 1, 2, 1, 2)] == [1, 0, 1, 0, 0]
    assert snapshot(cache) == before
    assert [start(build(indent=1)) for _ in range(2)] == [1, 0]


def test_a_graph_that_disagrees_is_refused_at_every_start(cache, monkeypatch):
    load = library.load

    def load_wrong(*args):
        run = load(*args)
        return lambda tensors: [each * 1.01 for each in run(tensors)]

    monkeypatch.setattr(library, "load", load_wrong)
    for _ in range(2):
        with pytest.raises(warmpipe.WarmpipeError, match="disagrees"):
            start(cache)


def test_notes_that_others_could_have_written_do_not_count(cache, new_machine):
    notes = new_machine()
    assert start(cache) == 1
    notes.chmod(0o777)
    assert [start(cache), start(cache)] == [1, 1]


def test_a_file_in_the_place_of_the_notes_fails_nothing(cache, new_machine):
    new_machine().touch()
    assert [start(cache), start(cache)] == [1, 1]


def test_notes_do_not_pile_up(cache, new_machine, monkeypatch):
    monkeypatch.setattr("warmpipe.serving.misses.comparison_notes.MAX_NOTES", 2)
    notes = new_machine()
    assert [start(cache, seed) for seed in (1, 2, 3, 3)] == [1, 1, 1, 0]
    assert len(os.listdir(notes)) == 2


def test_a_cache_that_has_served_once_spares_every_machine(cache, new_machine):
    assert [start(cache), start(cache, attach=attached)] == [1, 0]
    new_machine()
    assert start(cache) == 0


def test_a_saved_folder_spares_every_machine(cache, new_machine, tmp_path):
    for name in "compared now", "compared earlier":
        with attached(module := net(1), cache), torch.no_grad():
            module(*inputs())
            warmpipe.save_pipe(module, tmp_path / name)
        new_machine()
        assert [start(tmp_path / name, seed) for seed in (1, 2)] == [0, 1]


@pytest.mark.wide
def test_a_check_with_weights_makes_the_comparison_for_the_server(new_machine, tmp_path):
    new_machine()
    models.ddpm().save_pretrained(model := tmp_path / "ddpm")
    job = model, "--arg", "num_inference_steps=2", "--cache-dir", tmp_path / "cache"
    scripts.cachectl("build", *job, "--no-weights")

    def serve():
        pipe = DiffusionPipeline.from_pretrained(model)
        with warmpipe.load_pipe(pipe, tmp_path / "cache") as cached:
            models.picture(pipe)
        return cached.stats.checks

    scripts.cachectl("check", *job)
    assert serve() == 0
    new_machine()
    scripts.cachectl("check", *job, "--no-weights")
    assert serve() == 1
