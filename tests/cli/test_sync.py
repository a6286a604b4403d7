"""push, pull and keygen, as real processes."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import scripts
from support.entries import make_entry
from support.hub import TOKEN, hub  # noqa: F401
from warmpipe.store import Store
from warmpipe.store.units import format_size

REMOTE = "hf://acme/graphs"


@pytest.fixture
def server(hub):  # noqa: F811
    return hub


@pytest.fixture
def run(tmp_path, server):
    def cachectl(line, status=0, **variables):
        done = scripts.cachectl(*line.split(), status=status, cwd=tmp_path, **variables)
        assert TOKEN not in done.stdout + done.stderr
        return done

    return cachectl


@pytest.fixture
def entry(tmp_path):
    return Store(tmp_path / "ci").publish(*make_entry())


def test_from_keygen_to_a_signed_pull(run, entry, tmp_path):
    other = Store(tmp_path / "ci").publish(*make_entry(model="acme/[big]", revision="r2"))
    made = json.loads(run("keygen team --json").stdout)
    pushed = run(f"push {REMOTE} --sign-key team --cache-dir ci", HF_DEBUG="1", FORCE_COLOR="1")
    assert entry.id[:8] in pushed.stdout
    assert "pushing" in pushed.stderr and "Pushed 2 entries" in pushed.stderr
    listed = json.loads(run(f"list --remote {REMOTE} --filter revision=r2 --json").stdout)
    assert [row["id"] for row in listed] == [other.id]

    refused = run(f"pull {REMOTE} --cache-dir node", status=1)
    assert made["fingerprint"] in refused.stderr and "--trust-key" in refused.stderr
    planned = run(f"pull {REMOTE} --trust-unsigned --dry-run --cache-dir node")
    assert "Would pull 2 entries" in planned.stderr
    assert not (tmp_path / "node").exists()

    pulled = run(f"pull {REMOTE} --trust-key team.pub --model acme/[big] --json --cache-dir node")
    assert [row["id"] for row in json.loads(pulled.stdout)["transferred"]] == [other.id]
    assert list(Store(tmp_path / "node").scan("")) == [other]


def test_this_machine_takes_only_what_runs_here(run, tmp_path):
    from msgspec.structs import asdict

    from warmpipe.graph.device.machine import local_machines

    store = Store(tmp_path / "share")
    fits = store.publish(*make_entry(**asdict(local_machines()[0])))
    store.publish(*make_entry(torch_version="1.0"))
    run("pull share --this-machine --cache-dir node", WARMPIPE_TRUST_UNSIGNED="1")
    assert list(Store(tmp_path / "node").scan("")) == [fits]


def test_two_processes_push_at_once(run, server, tmp_path):
    for name in "ab":
        Store(tmp_path / name).publish(*make_entry(payload=name.encode()))
        Store(tmp_path / name).publish(*make_entry(component=name))
    server.add_repo("acme/graphs")
    both_are_committing = threading.Barrier(2, timeout=60)
    server.intercept("commit", lambda answer: (both_are_committing.wait(), answer())[1], times=2)
    with ThreadPoolExecutor() as pool:
        done = pool.map(run, [f"push {REMOTE} --json --cache-dir {name}" for name in "ab"])
    reports = [json.loads(each.stdout) for each in done]
    assert sorted(len(report["transferred"]) for report in reports) == [1, 2]
    assert sum(b"v1/entries" in each.body for each in server.seen("commit")) == 3


def test_a_silent_upload_does_not_keep_the_process_alive(run, server, entry, tmp_path):
    Store(tmp_path / "ci").publish(*make_entry(component="vae.decoder"))
    server.hang("upload")
    failed = run(f"push {REMOTE} --cache-dir ci", status=1, WARMPIPE_REMOTE_TIMEOUT="1")
    assert "did not answer" in failed.stderr
    assert len(server.seen("upload")) == 2


def test_failures_exit_with_1_and_wrong_usage_with_2(run, server, entry):
    assert "needs a token" in run(f"push {REMOTE} --cache-dir ci", 1, HF_TOKEN="").stderr
    assert "HF_HUB_OFFLINE" in run(f"pull {REMOTE} --cache-dir ci", 1, HF_HUB_OFFLINE="1").stderr
    assert "key file nokey" in run(f"push {REMOTE} --sign-key nokey --cache-dir ci", 2).stderr
    assert server.requests == []


def test_a_pull_that_matches_nothing_says_so(run, entry):
    failed = run("--cache-dir node pull ci --model acme/tinny", status=1)
    assert "none of the 1 entries" in failed.stderr and "Did you mean 'acme/tiny'?" in failed.stderr
    failed = run("--cache-dir node pull ci --filter dtype=bf16 --json", status=1)
    assert json.loads(failed.stdout)["transferred"] == []
    assert "holds no entries" in run("--cache-dir node pull .").stderr


def test_a_remote_is_cleaned(run, entry, tmp_path):
    old = make_entry(model="acme/old", libraries={"diffusers": "0.35.2", "peft": "0.17.1"})
    Store(tmp_path / "ci").publish(*old)
    run(f"--cache-dir ci push {REMOTE}")
    there = f"--remote {REMOTE} --cache-dir admin"
    run(f"pin {entry.id[:8]} {there}")
    listed = run(f"list {there}")
    assert f"{entry.id[:8]}*" in listed.stdout and listed.stdout.count("*") == 1
    shown = json.loads(run(f"show {entry.id[:8]} {there} --json").stdout)
    assert (shown["id"], shown["pinned"]) == (entry.id, True)
    total = format_size(entry.size_bytes + old[0].blobs["package"].size)
    assert f"2 entries in {REMOTE}, {total} in all" in listed.stderr
    assert "is not signed" in run(f"verify {there}", status=1).stdout
    assert "0 problems" in run(f"verify {there}", WARMPIPE_TRUST_UNSIGNED="1").stderr
    assert "Would remove 1 entry" in run(f"rm acme/old --dry-run {there}").stderr
    assert "Add --yes" in run(f"prune --filter peft!=0.22 {there}", status=2).stderr
    assert "Removed 1 entry" in run(f"prune --filter peft!=0.22 --yes {there}").stderr
    assert "unpin --remote" in run(f"rm acme/tiny {there}", status=2).stderr

    assert "Removed 1 entry" in run("--cache-dir elsewhere rm acme/old --cache-dir ci").stderr
    assert list(Store(tmp_path / "ci").scan("")) == [entry]
