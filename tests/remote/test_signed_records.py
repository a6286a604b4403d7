"""Nodes sign the records that they write back, and `cachectl plan` uses only trusted ones."""

import json
import threading
import tomllib

import pytest

from support import scripts
from support.logs import end_logs
from support.schemas import validator
from support.sites import only
from warmpipe.remote.backends import hub_client
from warmpipe.remote.sync import gathering
from warmpipe.remote.sync.commands import opener
from warmpipe.remote.sync.write_back import WriteBack
from warmpipe.remote.trust.signing import Trust
from warmpipe.store.contents.recorded_calls import RecordedCall


class Call(str):
    """A call of the model of that name."""

    def repeated(self, times):
        return RecordedCall({"model": str(self)}, [], [], times)


def send(site, key, model):
    """Records one call as a new process would, and returns the paths of the new files."""
    before = site.all_files().keys()
    end_logs()
    log = gathering.log_of_calls(WriteBack(site.address, key, False))
    log.count(Call(model))
    log.flush()
    return [*site.all_files().keys() - before]


def unsigned(model, **more):
    """A file as the first release wrote it."""
    record = {"build": {"model": model}, "obstacles": [], "shapes": [], "times": 9}
    return json.dumps({"counts": [record], "replaces": [], **more}).encode()


def read(site, key, *, unsigned=False):
    found = gathering.read(opener(site.address)(), Trust([f"{key}.pub"], unsigned))
    return {each.build["model"]: each.times for each in found.records}, dict(found.passed_over)


@only("folder")
def test_a_plan_has_only_the_models_that_a_trusted_key_has_signed(site, key, other_key):
    def plan(*options, **settings):
        return scripts.cachectl("plan", "--remote", site.address, *options, **settings)

    def models(done):
        return {table["model"] for table in tomllib.loads(done.stdout)["build"]}

    site.change({f"v1/gathered/{'0' * 32}.json": unsigned("stranger/model")})
    refused = plan(WARMPIPE_TRUST_KEYS=f"{key}.pub", status=1)
    assert refused.stdout == ""
    assert "passed over 1 file of records: it is not signed." in refused.stderr
    assert "has no trusted record" in refused.stderr

    (path,) = send(site, key, "acme/model")
    validator("records").validate(json.loads(site.all_files()[path]))
    for _ in range(2):
        send(site, other_key, "other/model")
    trusting = plan("--trust-key", f"{key}.pub")
    assert models(trusting) == {"acme/model"}
    assert "passed over 2 files of records: each is signed by no trusted key" in trusting.stderr
    assert models(plan("--trust-unsigned")) == {"acme/model", "other/model", "stranger/model"}
    assert "need --remote" in scripts.cachectl("plan", "--trust-unsigned", status=2).stderr


@only("folder")
def test_an_untrusted_file_hides_no_trusted_one(site, key):
    (path,) = send(site, key, "acme/model")
    name = path.rpartition("/")[2]
    site.change(
        {
            f"v1/gathered/{'f' * 32}.json": unsigned("stranger/model", replaces=[name]),
            f"v1/records/{name}": unsigned("stranger/model"),
        }
    )
    assert read(site, key) == ({"acme/model": 1}, {"is not signed": 2})


@only("folder")
@pytest.mark.parametrize("takes_unsigned", [False, True])
def test_a_copy_or_an_edit_of_a_signed_file_does_not_count(takes_unsigned, site, key):
    (path,) = send(site, key, "acme/model")
    data = site.all_files()[path]
    site.change({f"v1/gathered/{'f' * 32}.json": data, path.replace("gathered", "records"): data})
    false = {"does not match its signature": 1}
    assert read(site, key, unsigned=takes_unsigned) == ({"acme/model": 1}, false)

    site.change(dict.fromkeys(site.all_files()) | {path: data.replace(b"acme/", b"evil/")})
    assert read(site, key, unsigned=takes_unsigned) == ({}, false)


@only("folder")
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is damaged"),
        (b"[]", "is damaged"),
        (b'{"counts":' + b"[" * 100_000, "is damaged"),
        (b" " * (3 << 20), "is damaged"),
        (unsigned("a/b", signature=None), "does not match its signature"),
    ],
    ids=["empty", "a list", "deep", "large", "a null signature"],
)
def test_a_malformed_file_is_passed_over(data, reason, site, key):
    site.change({f"v1/gathered/{'0' * 32}.json": data})
    assert read(site, key) == ({}, {reason: 1})


@only("s3")
def test_a_server_has_a_new_kind_of_call_at_once_and_holds_up_no_call(site, key, monkeypatch):
    log = gathering.log_of_calls(WriteBack(site.address, key, False))
    monkeypatch.setattr("warmpipe.store.log.WAIT_SECONDS", 60)
    log.keep(Call("acme/model"))
    assert read(site, key) == ({"acme/model": 1}, {})

    is_answering = threading.Event()
    site.server.intercept("*", lambda answer: is_answering.wait() and answer())
    monkeypatch.setattr("warmpipe.store.log.WAIT_SECONDS", 0.01)
    for _ in range(2):
        log.keep(Call("acme/other"))
    is_answering.set()
    assert log.flush()
    assert read(site, key) == ({"acme/model": 1, "acme/other": 2}, {})


@only("hub")
def test_a_hub_repo_gets_no_records(site, key, warnings_logged):
    site.server.add_repo("acme/graphs")
    assert send(site, key, "acme/model") == []
    assert warnings_logged() == []


@only("bucket")
@pytest.mark.skipif(not hub_client.HAS_BUCKETS, reason="the client has none")
def test_a_hub_bucket_gets_records_only_while_it_is_private(site, key, warnings_logged):
    assert len(send(site, key, "acme/model")) == 1
    site.server.public_buckets.add("acme/graphs")
    assert send(site, key, "acme/other") == []
    assert read(site, key) == ({"acme/model": 1}, {})
    assert warnings_logged() == []


@only("s3")
@pytest.mark.parametrize("may_overwrite", [True, False])
def test_records_do_not_pile_up_without_the_right_to_delete(may_overwrite, site, key, monkeypatch):
    monkeypatch.setattr(gathering, "MAX_FILES", 3)
    site.server.may_delete, site.server.overwrite_deletes = False, not may_overwrite
    log = gathering.log_of_calls(WriteBack(site.address, key, False))
    for _ in range(3):
        log.count(Call("acme/steady"))
        assert log.flush()
    assert read(site, key) == ({"acme/steady": 3}, {})
    for number in range(5):
        send(site, key, f"acme/model{number}")
    assert len(site.all_files()) == 3
    assert ("acme/model4" in read(site, key)[0]) == may_overwrite
