"""How long a command waits for the Hub's quotas. The clock moves only while warmpipe sleeps."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.entries import make_entry
from warmpipe.errors import RemoteError
from warmpipe.remote import retries
from warmpipe.remote.addresses import parse_address
from warmpipe.remote.backends.schemes import connector
from warmpipe.remote.contract import Access
from warmpipe.remote.sync.commands import opener, push

REPO = "acme/graphs"
REMOTE = f"hf://{REPO}"
ALWAYS = float("inf")


@pytest.fixture(autouse=True)
def repo(hub):
    made = hub.add_repo(REPO)
    made.commit({"v1/a": b"text"})
    return made


def kept_open():
    """The remote as a server holds it, with no more patience than its timeout."""
    return connector(parse_address(REMOTE), Access(30, 30, only_reads=True))()


def test_the_fake_hub_limits_requests_in_fixed_windows(hub, waits):
    quotas = hub.enforce_quotas(lambda: 100 + sum(waits), api=3, resolvers=2)
    remote = opener(REMOTE)()
    assert [remote.read("v1/a", 10) for _ in range(3)] == [b"text"] * 3
    assert int(sum(waits)) == 200
    assert all(remote.files("v1") for _ in range(4))
    assert int(sum(waits)) == 500
    assert quotas.refused == {("resolvers", 0): 1, ("api", 300): 1}
    assert quotas.used == {
        ("api", 0): 1,
        ("resolvers", 0): 2,
        ("resolvers", 300): 1,
        ("api", 300): 3,
        ("api", 600): 1,
    }


def test_the_fake_hub_limits_commits_by_the_hour(hub, builder, waits):
    quotas = hub.enforce_quotas(lambda: 600 + sum(waits), commits=1)
    builder.publish(*make_entry())
    push(builder, REMOTE)  # The entry is one commit, and the hints are another.
    assert int(sum(waits)) == 3000
    assert quotas.refused == {("commits", 0): 1}
    assert quotas.used["commits", 0] == quotas.used["commits", 3600] == 1


@pytest.mark.parametrize("asked", [0, 280])
def test_patience_bounds_the_sum_of_one_calls_waits(asked, hub, waits):
    hub.fail("resolve", 429, headers={"Retry-After": asked}, times=ALWAYS)
    with pytest.raises(RemoteError) as caught:
        opener(REMOTE, patience=100 + 2 * asked)().read("v1/a", 10)
    assert 2 * asked < round(sum(waits), 6) <= 100 + 2 * asked
    assert isinstance(caught.value, retries.QuotaSpent)
    assert caught.value.seconds == asked


def test_patience_bounds_the_sum_over_calls_that_succeed(hub, waits):
    hub.enforce_quotas(lambda: sum(waits), resolvers=1)
    remote = opener(REMOTE, patience=700)()
    assert [remote.read("v1/a", 10) for _ in range(3)] == [b"text"] * 3
    with pytest.raises(RemoteError, match="Try again in 300 s"):
        remote.read("v1/a", 10)
    assert int(sum(waits)) == 600
    assert opener(REMOTE, patience=700)().read("v1/a", 10) == b"text"  # Another command may wait.


def test_patience_bounds_the_sum_over_reopenings(hub, builder, waits):
    builder.publish(*make_entry())
    hub.fail("info", 429, headers={"Retry-After": 1000})
    hub.fail("commit", 429, message="You can retry this action in about 1 hour.", times=ALWAYS)
    with pytest.raises(RemoteError, match="Try again in 3600 s"):
        push(builder, REMOTE)
    assert int(sum(waits)) == 1000 + 3600


def test_threads_that_wait_together_spend_the_patience_once(hub, monkeypatch):
    together = threading.Barrier(4)
    monkeypatch.setattr(retries, "sleep", lambda seconds: together.wait(60))
    remote = opener(REMOTE, patience=600)()
    for _ in range(2):
        hub.fail("resolve", 429, headers={"Retry-After": 280}, times=4)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(remote.read, ["v1/a"] * 4, [10] * 4)) == [b"text"] * 4
    hub.fail("resolve", 429, headers={"Retry-After": 280})
    monkeypatch.setattr(retries, "sleep", lambda seconds: None)
    with pytest.raises(RemoteError, match="Try again in 280 s"):
        remote.read("v1/a", 10)


def test_a_remote_that_is_kept_open_has_its_patience_for_each_call(hub, waits):
    remote = kept_open()
    hub.fail("resolve", 429, headers={"Retry-After": 20}, times=2)
    with pytest.raises(RemoteError, match="Try again in 20 s"):
        remote.read("v1/a", 10)
    assert int(sum(waits)) == 20
    for _ in range(3):
        hub.fail("resolve", 429, headers={"Retry-After": 20})
        assert remote.read("v1/a", 10) == b"text"
