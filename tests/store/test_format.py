"""The format is a promise to every cache that has been written."""

import hashlib
import json
import shutil

import pytest
from msgspec.structs import replace

from support.entries import make_entry, make_key
from support.fleet import find_or_build
from support.schemas import SCHEMAS, validate_cache, validator
from warmpipe.keys.manifest import Failure
from warmpipe.keys.recipe import RecipeKey

STAND_IN = "040bd89f54c2193f6b9ff946a47a362b565c3be77796cfed5fa9c69dd1290fe0"


@pytest.fixture
def example(store, monkeypatch):
    monkeypatch.setenv("WARMPIPE_ALLOW_WORLD_WRITABLE", "1")  # Its modes come from git's umask.
    shutil.copytree(SCHEMAS / "example", store.root)


def test_every_kind_of_file_fits_its_schema(store, cache):
    find_or_build(store)
    find_or_build(store, shape=(None, 4), conditions=[["==", ["%", "sample.shape[0]", 2], 0]])
    find_or_build(
        store, device="cuda", gpu_capability="9.0", cuda_version="12.8", force_upcast=True
    )
    store.remember(Failure(make_key(), "it has side effects", try_blocks=False))
    store.count("miss", reason="sample shape")
    cache.stats()
    assert validate_cache(store.root) == {"manifest", "failure", "lease", "stats"}


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(extra=1),
        lambda manifest: manifest.update(format=2),
        lambda manifest: manifest["key"]["machine"].pop("torch_version"),
        lambda manifest: manifest["key"]["call"].update(conditions=[["eval", "1"]]),
        lambda manifest: manifest["blobs"]["package"].update(digest="../x"),
    ],
)
def test_the_schema_refuses_what_is_not_a_manifest(change):
    manifest = json.loads(make_entry()[0].encode())
    change(manifest)
    assert not validator("manifest").is_valid(manifest)


def test_the_frozen_example_is_still_read(example, store, cache):
    assert validate_cache(store.root) == {"manifest"}
    assert cache.verify().problems == []
    assert store.at(replace(make_key(), recipe=RecipeKey(1, {}))).id == STAND_IN
    found = {
        (entry.revision, entry.inputs["sample"], entry.pinned)
        for entry in cache.entries(filters=["model=example/stand-in*"])
    }
    assert found == {
        ("r1", "float32 [1, 4, 8, 8]", True),
        ("r2", "float32 [1, 4, 8, 8]", False),
        ("r1", "float16 [*, 4, 8, 8]", False),
    }


def test_names_follow_from_the_spec_alone(example, store):
    """FORMAT.md's rules, with none of warmpipe's code."""

    def digest(value):
        text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        return hashlib.sha256(text.encode()).hexdigest()

    paths = list(store.root.glob("v1/entries/*/*/*/*.json"))
    assert len(paths) >= 3
    for path in paths:
        manifest = json.loads(path.read_bytes())
        key = manifest["key"]
        model, call, machine = key["model"], key["call"], key["machine"]
        shapes = {name: tensor["shape"] for name, tensor in call["tensors"].items()}
        if any(None in shape for shape in shapes.values()):
            shapes = {name: len(shape) for name, shape in shapes.items()}
        slot = [model["component"], model["force_upcast"], shapes, call["values"], call["switches"]]
        slot += [machine["torch_version"], machine["device"], machine["platform"], key["recipe"]]
        folders = [digest(part)[:16] for part in (key["module"]["class_name"], key["module"], slot)]
        assert list(path.parts[-4:]) == [*folders, f"{digest(key)}.json"]
        assert manifest["checksum"] == digest(manifest | {"checksum": ""})
