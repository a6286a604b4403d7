"""`cachectl why`, on misses that a test has noted."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from support.command import Cachectl
from support.logs import flush_logs
from warmpipe.errors import Difference
from warmpipe.store import Store
from warmpipe.store.contents import misses, tallies
from warmpipe.store.contents.misses import RecentMiss

NEAREST = "0123abcd" * 8
BUILD = "cachectl plan > recorded.toml && cachectl build --plan recorded.toml"


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    store.create()
    return store


def miss(*causes, reason="a reason", days_ago=0, is_recorded=True, model="acme/tiny"):
    made = RecentMiss.now(
        model=model,
        component="unet",
        inputs="The call has sample float32 [1].",
        reason=reason,
        nearest=NEAREST if causes else None,
        causes=[Difference(*cause) for cause in causes],
        is_recorded=is_recorded,
    )
    return replace(made, last_seen=made.last_seen - timedelta(days=days_ago))


def note(store, *noted):
    for each in noted:
        store.count_miss(each)
    flush_logs()


def test_the_latest_miss_comes_first_and_torch_is_not_imported(store):
    cachectl = Cachectl(store.root)
    assert cachectl("why").stderr.startswith("No recent miss")
    shape = ("sample shape", [2], [1])
    note(store, miss(shape, days_ago=9), miss(reason="no entry", days_ago=5, model="a\x1b[2J"))
    note(store, miss(shape, days_ago=3), miss(reason="long ago", days_ago=31))
    done = cachectl("why", PYTHONPROFILEIMPORTTIME="1")
    first, second = done.stdout.split("\n\n")
    assert first.splitlines() == [
        "unet of acme/tiny: 2 misses, the last 3 days ago",
        "  The call has sample float32 [1].",
        "  It differs from graph 0123abcd:",
        "    sample shape    cached [2], requested [1]",
        "  Plan with this cache, and build on a machine like the node that missed:",
        f"    {BUILD}",
    ]
    assert second.startswith("unet of a\\x1b[2J: 1 miss,") and "had no graph" in second
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and "torch" not in imported


def test_each_cause_has_its_command(store):
    commands = {
        miss(("peft", "installed", "not installed")): "pip install peft",
        miss(("diffusers version", "0.42.0", "0.43.0")): "pip install diffusers==0.42.0",
        miss(("diffusers version", "0.42.0", "0.43.0"), ("sample shape", [2], [1])): BUILD,
        miss(("diffusers version", "1; reboot", "0.43.0")): BUILD,
        miss(("our_own_code", "installed", "not installed")): BUILD,
        miss(reason="remote fault"): "cachectl doctor",
        miss(is_recorded=False): "WARMPIPE_ON_MISS=compile cachectl run -- PROGRAM",
    }
    note(store, *commands)
    found = [each["command"] for each in Cachectl(store.root).json("why")]
    assert sorted(found) == sorted(commands.values())


def test_storage_is_bounded_and_a_new_miss_always_gets_in(store):
    wide = "\N{GRINNING FACE}" * 1000
    causes = [(wide, wide, wide)] * 20
    for batch in range(tallies.MAX_FILES + 1):
        count = 2 * misses.MAX_MISSES if batch == 0 else 1
        note(store, *(miss(*causes, model=f"{n}{wide}", days_ago=1) for n in range(count)))
    note(store, miss(reason="new"))
    kept = misses.MISSES.total(store.tree)
    assert (len(kept), kept[0].reason) == (misses.MAX_MISSES, "new")
    sizes = [path.stat().st_size for path in (store.tree.top / "misses").iterdir()]
    assert len(sizes) == 2 and max(sizes) < tallies.MAX_BYTES
