"""Real graphs, from one cache through a Hub repo to nodes with no compiler."""

import time

import pytest
import torch

import warmpipe
from support import scripts
from support.hub import hub  # noqa: F401
from support.modules import inputs, net
from support.sites import minio, only, site  # noqa: F401
from support.twins import Twins, distance
from warmpipe.remote.trust import signing_keys

pytestmark = pytest.mark.compiles

REMOTE = "hf://acme/graphs"


def run(module):
    return module(*inputs())


@pytest.fixture
def server(hub, shared_cache, tmp_path, monkeypatch):  # noqa: F811
    """Holds the signed graph of `net()`. From here on, there is no compiler."""
    cache = warmpipe.Cache(shared_cache)
    entry = cache.compile(net(), inputs())
    signing_keys.generate(tmp_path / "team")
    cache.push(REMOTE, [entry.id], sign_key=tmp_path / "team")
    monkeypatch.setenv("CXX", "/bin/false")
    return hub


def test_pull_and_serve(server, tmp_path):
    node = warmpipe.Cache(tmp_path / "node")
    report = node.pull(REMOTE, trust_keys=[tmp_path / "team.pub"], this_machine=True)
    assert len(report.transferred) == 1
    assert Twins(net, run, cache_dir=node.dir, on_miss="raise").agree().loads == 1


def test_attach_fetches_ahead_of_the_first_call(server, tmp_path):
    server.requests.clear()
    node, trusted = warmpipe.Cache(tmp_path / "node"), (tmp_path / "team.pub").read_text()
    twins = Twins(net, run, cache_dir=node.dir, remotes=[REMOTE], trust_keys=[trusted])
    deadline = time.monotonic() + 30
    while not node.entries():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert twins.agree().loads == 1
    assert len(server.requests) <= 4


@pytest.mark.parametrize("state", ["with shortlists", "without", "down"])
def test_load_pipe_takes_a_repo(state, server, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMPIPE_CACHE_DIR", str(tmp_path / "node"))
    module, trusted = net(), [tmp_path / "team.pub"]
    expected, repo = run(module), server.repos["acme/graphs"]
    if state == "without":
        repo.commit({name: None for name in repo.files if "shortlists" in name})
    if state == "down":
        warmpipe.Cache().pull(REMOTE, trust_keys=trusted)
        server.fail("*", 403, times=100)
    refusal = warmpipe.RemoteError if state == "down" else warmpipe.ArtifactMismatch
    with pytest.raises(refusal, match=r"403|dtype"):
        warmpipe.load_pipe(net().double(), REMOTE, trust_keys=trusted)
    with warmpipe.load_pipe(module, REMOTE, trust_keys=trusted) as cached, torch.no_grad():
        assert distance(run(module), expected) < 1e-5
    assert (cached.stats.loads, cached.stats.compiled_calls) == (1, 1)


def test_load_pipe_runs_nothing_untrusted_from_a_repo(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMPIPE_CACHE_DIR", str(tmp_path / "node"))
    with pytest.raises(warmpipe.UntrustedArtifact):
        warmpipe.load_pipe(net(), REMOTE).warm(*inputs())
    assert warmpipe.Cache().entries() == []
    with pytest.raises(warmpipe.UsageError, match="would ignore trust_keys"):
        warmpipe.load_pipe(net(), tmp_path, trust_keys=[tmp_path / "team.pub"])


def test_save_pipe_follows_the_signing_key(server, shared_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMPIPE_SIGN_KEY", str(tmp_path / "team"))
    module = net()
    warmpipe.attach(module, cache_dir=shared_cache).warm(*inputs())
    warmpipe.save_pipe(module, tmp_path / "saved")
    node = warmpipe.Cache(tmp_path / "node", trust_keys=[tmp_path / "team.pub"])
    assert len(node.pull(tmp_path / "saved").transferred) == 1


def test_processes_that_share_a_cache_download_once_and_adopt(server, tmp_path):
    script = """
        from support.modules import inputs, net
        module = net(seed=1)
        expected = module(*inputs())
        cached = warmpipe.attach(module, on_miss="raise")
        report(cached, error=distance(module(*inputs()), expected))
    """
    settings = {
        "WARMPIPE_CACHE_DIR": tmp_path / "node",
        "WARMPIPE_REMOTES": REMOTE,
        "WARMPIPE_TRUST_KEYS": tmp_path / "team.pub",
    }
    nodes = [scripts.start(script, **settings) for _ in range(3)]
    for served in map(scripts.finish, nodes):
        assert (served["loads"], served["compiled_calls"]) == (1, 1)
        assert served["error"] < 1e-5
    assert len(server.seen("download")) == 1


def test_an_untrusted_graph_is_neither_run_nor_stored(server, tmp_path, warnings_logged):
    options = {"cache_dir": tmp_path / "node", "remotes": [REMOTE]}
    with pytest.raises(warmpipe.UntrustedArtifact, match="trust"):
        warmpipe.attach(net(), on_miss="raise", **options).warm(*inputs())
    Twins(net, run, on_miss="eager", **options).agree(eager=True)
    assert warmpipe.Cache(tmp_path / "node").entries() == []


def test_a_remote_that_never_answers_leads_to_the_miss_policy(
    server, tmp_path, monkeypatch, warnings_logged
):
    monkeypatch.setenv("WARMPIPE_REMOTE_TIMEOUT", "0.5")
    server.hang()
    twins = Twins(
        net,
        run,
        cache_dir=tmp_path / "node",
        remotes=[REMOTE],
        trust_unsigned=True,
        on_miss="eager",
    )
    twins.agree(eager=True)
    twins.agree(eager=True, moved=False)
    assert [REMOTE in text for text in warnings_logged()] == [True, True]


@only("s3")
def test_cold_nodes_with_no_shared_disk_compile_once(site, tmp_path):  # noqa: F811
    signing_keys.generate(tmp_path / "team")
    options = {"write_back": site.address, "sign_key": tmp_path / "team", "on_miss": "background"}
    modules = [net() for _ in range(3)]
    expected = run(modules[0])
    nodes = [
        warmpipe.attach(module, cache_dir=tmp_path / f"node{number}", **options)
        for number, module in enumerate(modules)
    ]
    with torch.no_grad():
        for module in modules:
            run(module)
        assert all(node.wait(600) for node in nodes)
        assert max(distance(run(module), expected) for module in modules) < 1e-5
    counts = [(n.stats.compiles, n.stats.loads, n.stats.compiled_calls) for n in nodes]
    assert sorted(counts) == [(0, 1, 1), (0, 1, 1), (1, 0, 1)]
