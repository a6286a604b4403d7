"""What `list` and `prune` say is true."""

import pytest

from support.command import Cachectl
from support.entries import make_entry
from support.folders import add
from warmpipe.cache import Cache
from warmpipe.keys.encoding import canonical
from warmpipe.keys.manifest import Manifest, labelled
from warmpipe.store import Store
from warmpipe.system import prebuilt

PEFT = {"peft": "0.21.0"}


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "cache")


@pytest.fixture
def cachectl(store):
    return Cachectl(store.root)


def test_a_graph_has_one_row_however_many_revisions_have_adopted_it(store, cachectl):
    pulled = add(store, days_unused=3)
    copies = [store.publish(pulled.adopted(f"r{n}", "acme/tuned"), {}) for n in range(2, 7)]
    other = add(store, shape=(2, 4, 8, 8), payload=b"", days_unused=2)
    done = cachectl("list")
    _, first, second = done.stdout.splitlines()
    assert first.split()[:3] == [pulled.id[:8], "acme/tiny", "+5"] and "days" not in first
    assert second.startswith(other.id[:8])
    assert done.stderr.startswith("2 graphs as 7 entries in")
    assert len(cachectl.json("list")) == len(cachectl("list", "-q").stdout.split()) == 7
    assert store.original_id(copies[0]) == pulled.id

    Cache(store.root).pin(copies[3].id)
    assert f"{copies[3].id[:8]}*" in cachectl("list").stdout
    assert store.original_id(copies[0]) == copies[3].id


def test_guidance_and_loras_are_told_apart(store, cachectl):
    whole = {"model": labelled("acme/tiny", {"width": 32, "height": 32, "batch": 1})}
    part = {"model": labelled("acme/tiny", {"width": 32, "height": 32}), "component": "unet.Block"}
    add(store, **whole)
    guided = add(store, **whole, shape=(2, 4, 8, 8))
    loras = [add(store, **whole, libraries=PEFT, padding_mode=rank) for rank in (4, 8)]
    add(store, **part)
    add(store, **part, shape=(2, 4, 8, 8))
    heading, *rows = cachectl("list").stdout.splitlines()
    assert {row[heading.index("FOR") : heading.index("BUILT")].strip() for row in rows} == {
        "32x32 b1",
        "32x32 b1 cfg",
        *(f"32x32 b1 LoRA {each.key.module.structure[:4]}" for each in loras),
        "32x32 [1,4,8,8]",
        "32x32 [2,4,8,8]",
    }
    cache = Cache(store.root)
    assert [each.id for each in cache.entries(filters=["guidance=true"])] == [guided.id]
    assert len(cache.entries(filters=["lora=*"], sort="guidance")) == 2
    assert len(cache.entries(sort="lora")) == 6


def test_show_says_which_lora_a_graph_is_for(store, cachectl):
    manifest, blobs = make_entry(libraries=PEFT)
    blobs["structure"] = canonical({f"{n}.to_q.r[<adapter 0>]": "4" for n in ("a", "b")})
    store.publish(Manifest.create(manifest.key, blobs, model="m", build_seconds=1), blobs)
    shown = [" ".join(line.split()) for line in cachectl("show", manifest.id).stdout.splitlines()]
    assert "LoRA on to_q (2 layers) rank 4" in shown


def test_prune_names_the_machines_headers(store, cachectl, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMPIPE_PREBUILT_DIR", str(tmp_path / "headers"))
    prebuilt.folder().mkdir(mode=0o700)
    headers = prebuilt.folder() / ("0" * 64)
    headers.write_bytes(bytes(2_000_000))
    cachectl("prune", "--all", status=2)  # It asks, even if only they would go.
    size = add(store).size_bytes
    report = cachectl.json("prune", "--all", "--dry-run")
    assert (report["leftovers"], report["header_bytes"]) == (0, 2_000_000)
    assert cachectl("prune", "--all", "--yes").stderr.splitlines() == [
        f"Removed 1 entry, freeing {size} B and leaving 0 B.",
        "Removed 2.0 MB of this machine's precompiled headers, which are not in the cache. "
        "The next build makes them again.",
    ]
    assert not headers.exists()
