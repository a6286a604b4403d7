import dataclasses
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import constants

from support import fleet
from support.entries import make_entry
from support.fleet import reading
from warmpipe.errors import CacheMiss, CorruptArtifact, Difference, RemoteError, UsageError
from warmpipe.lookup import Caches
from warmpipe.remote import remote_paths
from warmpipe.remote.addresses import FolderAddress, HubAddress, parse_address
from warmpipe.remote.reading import search, shortlists
from warmpipe.remote.retries import RemoteTimeout
from warmpipe.remote.sync import read_through
from warmpipe.remote.sync.commands import push

REMOTE = "hf://acme/graphs"
DYNAMIC = {"shape": (None, 4, 8, 8), "conditions": [["<=", "sample.shape[0]", 4]]}


problems = []
"""Those of the last fetch."""


def fetch(remotes, share_revisions=True, **fields):
    found, problems[:] = fleet.fetch(remotes, share_revisions, **fields)
    return found


def warnings_in(caplog):
    return [record for record in caplog.records if record.levelname == "WARNING"]


def test_the_settings_name_remotes_and_keys(site, builder, key, other_key, monkeypatch):
    manifest, blobs = make_entry()
    builder.publish(manifest, blobs)
    push(builder, site.address, sign_key=key)
    assert not reading(None).remotes
    monkeypatch.setenv("WARMPIPE_REMOTES", site.address)
    monkeypatch.setenv("WARMPIPE_TRUST_KEYS", f"{other_key}.pub, {key}.pub")
    assert not reading([]).remotes

    fetched = fetch(reading(None))
    assert (fetched.manifest, fetched.blobs) == (manifest, blobs)
    assert remote_paths.signature(manifest, *fetched.signatures) in site.files
    assert fetch(reading(None, trust_keys=[])) is None
    monkeypatch.setenv("WARMPIPE_TRUST_UNSIGNED", "1")
    assert fetch(reading(None, trust_keys=[])).manifest == manifest
    assert fetch(reading(None, trust_keys=[], trust_unsigned=False)) is None


def test_only_a_graph_that_fits_is_fetched_and_the_same_revision_first(site, builder, caplog):
    exact, older, dynamic, _ = (
        builder.publish(*make_entry(**fields))
        for fields in (
            {"revision": "exact"},
            {"revision": "older", "libc": "glibc 2.31"},
            {"revision": "dynamic", **DYNAMIC},
            {"revision": "newer", "cpu_level": "x86-64-v4"},
        )
    )
    push(builder, site.address, trust_unsigned=True)
    remotes = reading(site.address, trust_unsigned=True)
    for manifest in (exact, older, dynamic):
        for share in (True, False):
            assert fetch(remotes, share, revision=manifest.key.model.revision).manifest == manifest
    assert fetch(remotes, revision="newer").manifest in (exact, older)
    assert fetch(remotes, shape=(4, 4, 8, 8)).manifest == dynamic
    assert fetch(remotes, False, revision="newer") is None
    assert fetch(remotes, shape=(5, 4, 8, 8)) is None
    assert fetch(remotes, dtype="float16") is None
    assert problems == warnings_in(caplog) == []


def test_a_slot_of_many_revisions_costs_few_downloads(hub):
    files = {}
    for number in range(1000):
        manifest, blobs = make_entry(revision=f"r{number}", libc="glibc 2.31")
        files[remote_paths.manifest(manifest.key)] = manifest.encode()
    files |= {remote_paths.blob(ref): blobs[role] for role, ref in manifest.blobs.items()}
    hub.add_repo("acme/graphs").commit(files)
    hub.page_size = 400
    remotes = reading(REMOTE, trust_unsigned=True)

    assert fetch(remotes, revision="r777").manifest.key.model.revision == "r777"
    assert len(hub.seen("resolve", "entries")) <= 8 + 1  # A batch, and its own revision's.
    hub.requests.clear()
    assert fetch(reading(REMOTE, trust_unsigned=True), libc="glibc 2.17", revision="new") is None
    assert len(hub.seen("resolve", "entries")) == search.MAX_MANIFESTS_PER_FOLDER
    [problem] = problems
    assert isinstance(problem, CacheMiss) and "936 more entries" in str(problem)


def test_a_bad_entry_gives_way_to_one_that_can_be_adopted(site, builder, key, caplog):
    signed = builder.publish(*make_entry(revision="r2"))
    push(builder, site.address, sign_key=key)
    builder.publish(*make_entry(payload=b"unsigned"))
    push(builder, site.address, trust_unsigned=True)
    site.change(dict.fromkeys(shortlists.naming(signed)))
    remotes = reading(site.address, trust_keys=f"{key}.pub")
    assert [fetch(remotes).manifest for _ in range(2)] == [signed, signed]
    [warning] = warnings_in(caplog)
    assert "not signed" in warning.message


@pytest.mark.parametrize("trouble", ["down", "silent", "503", "offline", "corrupt", "no repo"])
def test_a_bad_remote_costs_one_warning_and_the_next_is_asked(
    trouble, hub, builder, caplog, monkeypatch
):
    manifest = builder.publish(*make_entry())
    push(builder, REMOTE, trust_unsigned=True)
    monkeypatch.setenv("WARMPIPE_REMOTE_TIMEOUT", "1" if trouble == "silent" else "30")
    {
        "down": hub.close,
        "silent": hub.hang,
        "503": lambda: hub.fail("*", 503, times=100),
        "offline": lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
        "corrupt": lambda: hub.corrupt(times=100),
        "no repo": hub.repos.clear,
    }[trouble]()
    expected = {"silent": RemoteTimeout, "corrupt": CorruptArtifact}.get(trouble, RemoteError)
    remotes = reading([REMOTE, builder.root], trust_unsigned=True)

    for _ in range(3):
        hub.requests.clear()
        assert fetch(remotes).manifest == manifest
        [problem] = problems
        assert isinstance(problem, expected)
    [warning] = warnings_in(caplog)
    assert warning.name == "warmpipe" and "acme/graphs" in warning.message
    assert bool(hub.requests) == (trouble == "corrupt")


def test_a_large_entry_gets_more_time_than_the_timeout(hub, builder, monkeypatch):
    manifest = builder.publish(*make_entry(payload=random.Random(0).randbytes(4 << 20)))
    push(builder, REMOTE)
    monkeypatch.setenv("WARMPIPE_REMOTE_TIMEOUT", "3")

    def slowly(answer):
        time.sleep(1.7)
        return answer()

    hub.intercept("resolve", slowly, matching=manifest.blobs["package"].digest)
    hub.intercept("download", slowly)
    assert fetch(reading(REMOTE, trust_unsigned=True)).manifest == manifest


def test_a_miss_does_not_wait_out_a_rate_limit(hub, waits):
    hub.fail("*", 429, headers={"RateLimit": '"api";r=0;t=280'})
    remotes = reading(REMOTE, trust_unsigned=True)
    assert fetch(remotes) is None
    assert "Try again in 280 s" in str(*problems) and waits == []


def test_a_remote_that_was_down_is_asked_again_later(builder, monkeypatch):
    monkeypatch.setattr(read_through, "REST_SECONDS", 0)
    remotes = reading(builder.root, trust_unsigned=True)
    assert fetch(remotes) is None
    assert "there is no folder" in str(*problems)
    manifest = builder.publish(*make_entry())
    assert fetch(remotes).manifest == manifest
    assert problems == []


@pytest.mark.parametrize(
    ("remotes", "options", "message"),
    [
        ("hf://acme", {}, "does not name a Hub repo"),
        ("hf://acme/graphs@", {}, "does not name a Hub repo"),
        ("https://user:secret@example.test/x", {}, r"can't start with https://\. Write"),
        ("hf://buckets/acme", {}, "does not name a bucket"),
        ("s3://", {}, "not followed by a bucket's name"),
        ("s3://key:secret@bucket/x", {}, "^s3:// is not followed by a bucket's name"),
        ("az://graphs/x?sig=secret", {}, "^the remote's prefix is not a plain path"),
        ("gs://graphs/../x", {}, "not a plain path"),
        ("s3://graphs/" + "x" * 701, {}, "700 bytes"),
        ([""], {}, "not a remote"),
        (7, {}, "strings or paths"),
        (REMOTE, {"trust_keys": ["/no/such/key.pub"]}, "can't read the key file"),
        (REMOTE, {"trust_unsigned": "no"}, "True or False"),
    ],
)
def test_bad_arguments_are_refused_at_once(remotes, options, message):
    with pytest.raises(UsageError, match=message):
        reading(remotes, **options)


@pytest.mark.parametrize("value", ["0", "soon"])
def test_a_bad_timeout_is_refused_at_once(value, monkeypatch):
    monkeypatch.setenv("WARMPIPE_REMOTE_TIMEOUT", value)
    with pytest.raises(UsageError, match="WARMPIPE_REMOTE_TIMEOUT"):
        reading(REMOTE)


def test_a_name_that_may_be_a_repo_or_a_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out/graphs").mkdir(parents=True)
    for name in ("acme/graphs", "out/graphs", "acme/graphs@stable"):
        with pytest.raises(UsageError, match=rf"ambiguous\. Write hf://{name} .* \./{name} "):
            parse_address(name)
    assert parse_address("hf://out/graphs@refs/pr/1") == HubAddress("out/graphs", "refs/pr/1")
    for folder in (Path("out/graphs"), "./acme/graphs", "graphs", "a/b/c"):
        assert parse_address(folder) == FolderAddress(tmp_path / folder)


def test_a_warm_start_imports_nothing_heavy(key):
    code = (
        "import sys; from warmpipe.lookup import Caches; from warmpipe.store import Store;"
        f"remotes = [{REMOTE!r}, 's3://graphs'];"
        "assert Caches.open(Store('cache'), remotes=remotes, trust_keys=[sys.argv[1]]).remotes;"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code, f"{key}.pub"], text=True).split()
    assert not {"torch", "huggingface_hub", "cryptography", "botocore"} & set(modules)


def test_a_graph_that_lacks_the_needed_sizes_hides_no_other(site, builder, node):
    builder.publish(*make_entry())
    dynamic = builder.publish(*make_entry(**DYNAMIC))
    push(builder, site.address)
    caches = Caches.open(node, remotes=[site.address], trust_unsigned=True)
    lookup = dataclasses.replace(
        fleet.look_up(caches), gaps=lambda key: [] if key.call.dynamic else [Difference("", 1, 2)]
    )
    assert lookup.find().manifest == dynamic
    assert [*node.scan("")] == [dynamic]


def test_misses_leave_nothing_behind_and_share_their_requests(site, builder, node):
    builder.publish(*make_entry())
    push(builder, site.address)
    caches = Caches.open(node, remotes=[site.address], trust_unsigned=True)
    requests = site.server.requests if site.server else []
    requests.clear()
    for size in range(9, 29):
        assert fleet.look_up(caches, shape=(1, 4, 8, size)).find() is None
    assert not node.root.exists()
    assert len(requests) <= 4


def test_a_build_looks_past_what_the_remote_said_earlier(hub, builder, node):
    hub.add_repo("acme/graphs")
    caches = Caches.open(node, remotes=[REMOTE], trust_unsigned=True)
    assert fleet.look_up(caches).find() is None
    builder.publish(*make_entry())
    push(builder, REMOTE)
    assert not fleet.find_or_build(caches)[0]
