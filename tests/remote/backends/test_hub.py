"""The real client against a server that misbehaves."""

import json
import logging
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import HfApi, constants, utils
from huggingface_hub.utils.tqdm import progress_bar_states

from support.entries import make_entry
from support.hub import READ_TOKEN, TOKEN, FakeHub
from support.loopback import Reply, json_reply
from support.sites import FLAT, list_remote, only
from warmpipe import Cache
from warmpipe.errors import CorruptArtifact, RemoteError
from warmpipe.keys.manifest import Manifest, labelled
from warmpipe.remote import remote_paths, retries
from warmpipe.remote.backends import hub_client
from warmpipe.remote.sync.commands import opener, pull, push

REPO = "acme/graphs"
REMOTE = f"hf://{REPO}"
ALWAYS = float("inf")


@pytest.fixture
def entry(builder):
    return builder.publish(*make_entry())


@pytest.fixture
def repo(hub, builder, entry):
    """A repo that holds `entry`."""
    push(builder, REMOTE, trust_unsigned=True)
    hub.requests.clear()
    return hub.repos[REPO]


@pytest.mark.parametrize("public", [False, True])
def test_a_new_repo_gets_a_card_and_is_private_unless_asked(hub, builder, entry, public):
    push(builder, REMOTE, public=public)
    assert hub.repos[REPO].private is not public
    assert f"cachectl pull {REMOTE}".encode() in hub.repos[REPO].files["README.md"]


def test_the_card_says_what_the_repo_has_until_someone_edits_it(hub, builder, repo, entry):
    def rows():
        return [line for line in repo.files["README.md"].decode().split("\n") if "| cpu |" in line]

    label = labelled("<b>x|y", {"width": 512, "height": 768, "batch": 2})
    builder.publish(*make_entry(model=label, revision="r2"))
    push(builder, REMOTE)
    assert [row.split(" | ")[:3] for row in rows()] == [
        ["| &#60;b&#62;x&#124;y", "unet", "512x768 b2"],
        ["| acme/tiny", "unet", "&#91;1,4,8,8&#93;"],
    ]
    Cache(builder.root).remove(entry.id, remote=REMOTE)
    assert len(rows()) == 1
    repo.commit({"README.md": (edited := repo.files["README.md"].replace(b"This is", b"It is"))})
    assert push(builder, REMOTE).transferred
    assert repo.files["README.md"] == edited


def test_a_repo_keeps_its_card_and_its_gitignore_drops_nothing(hub, builder, node, entry):
    hub.add_repo(REPO).commit({"README.md": b"ours", ".gitignore": b"blobs\n"})
    push(builder, REMOTE, public=True)
    assert hub.repos[REPO].files["README.md"] == b"ours"
    assert not hub.seen("create")
    assert len(pull(node, REMOTE, trust_unsigned=True).transferred) == 1


@pytest.mark.parametrize("path", ["model_index.json", "unet/model.safetensors"])
def test_a_models_own_repo_gets_no_card(path, hub, builder, entry):
    repo = hub.add_repo(REPO)
    repo.commit({path: b"the model's"})
    push(builder, REMOTE)
    assert "README.md" not in repo.files
    assert any(name.startswith(remote_paths.SHORTLISTS) for name in repo.files)
    assert len(hub.seen("tree", "recursive=false")) == 1


def test_a_repo_that_has_a_card_is_not_searched_for_other_files(hub, builder, repo):
    builder.publish(*make_entry(revision="r2"))
    push(builder, REMOTE)
    assert b"\n2 entries" in repo.files["README.md"]
    assert not hub.seen("tree", "recursive=false")


def test_a_prune_makes_commits_of_at_most_100_changes(hub, builder, repo):
    strays = {f"{remote_paths.BLOBS}/00/{number:064x}": b"" for number in range(250)}
    repo.commit(strays)
    Cache(builder.root).prune(all=True, remote=REMOTE)
    assert not any(name.startswith(remote_paths.BLOBS) for name in repo.files)
    # A commit has a line for its header, and one for each change.
    assert max(len(commit.body.splitlines()) - 1 for commit in hub.seen("commit")) == 100


def test_nothing_to_push_creates_no_repo(hub, builder):
    assert push(builder, REMOTE).transferred == []
    assert hub.repos == {}


def test_only_what_is_missing_is_sent(hub, builder, repo):
    push(builder, REMOTE)
    assert {request.route for request in hub.requests} == {"info", "tree", "resolve"}
    builder.publish(*make_entry(revision="r2"))
    assert push(builder, REMOTE).size_bytes == 0
    commit, _ = hub.seen("commit")  # The second has the shortlists.
    assert b"v1/entries" in commit.body and b"v1/blobs" not in commit.body


@pytest.mark.wide
def test_250_entries_go_in_whole_commits_and_come_back_in_pages(hub, builder, node, key):
    hub.page_size = 100
    for number in range(250):
        builder.publish(*make_entry(revision=f"r{number}", shape=(1, 4, 8, number % 50 + 1)))
    push(builder, REMOTE, sign_key=key)

    count = 0
    for files in hub.repos[REPO].commits.values():
        assert len(files) - count <= 100
        count = len(files)
        for manifest in (
            Manifest.decode(files[name]) for name in files if remote_paths.is_manifest(name)
        ):
            assert all(remote_paths.blob(ref) in files for ref in manifest.blobs.values())
    assert len(hub.seen("commit")) == 6 + 1  # The last has the hints.

    assert len(pull(node, REMOTE, trust_keys=f"{key}.pub").transferred) == 250
    assert set(map(Manifest.encode, node.scan(""))) == set(map(Manifest.encode, builder.scan("")))
    assert hub.seen("tree", "cursor=300")
    assert len(hub.seen("resolve", "v1/blobs")) == 52


def test_a_pull_reads_one_commit_while_the_repo_moves(hub, node, repo, entry):
    pinned = repo.branches["main"]

    def empty_the_repo(answer):
        repo.commit(dict.fromkeys(repo.files))
        return answer()

    hub.intercept("tree", empty_the_repo)
    assert pull(node, REMOTE, trust_unsigned=True).commit == pinned
    assert node.at(entry.key) == entry
    assert list_remote(REMOTE) == []
    assert list_remote(f"{REMOTE}@{pinned}") == [entry]


def test_a_branch_is_a_remote_of_its_own(hub, builder, entry):
    repo = hub.add_repo(REPO)
    repo.branches["team/dev"] = repo.branches["main"]
    push(builder, f"{REMOTE}@team/dev")
    assert list_remote(f"{REMOTE}@team/dev") == [entry]
    assert list_remote(REMOTE) == []


@pytest.mark.parametrize(
    ("token", "remote", "message"),
    [
        (None, REMOTE, "is private.*hf auth login"),
        ("hf_revoked", REMOTE, "401.*valid token"),
        (TOKEN, "hf://acme/typo", "no repo acme/typo"),
        (TOKEN, f"{REMOTE}@typo", "no revision typo"),
    ],
)
def test_a_pull_that_cannot_start_says_why(token, remote, message, node, repo, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token or "")
    with pytest.raises(RemoteError, match=message):
        pull(node, remote, trust_unsigned=True)
    assert not node.root.exists()


@pytest.mark.parametrize(
    ("token", "remote", "message"),
    [
        (None, REMOTE, "needs a token.*hf auth login"),
        ("hf_revoked", REMOTE, "401.*valid token"),
        (READ_TOKEN, REMOTE, "403.*write access"),
        (READ_TOKEN, "hf://acme/new", "403.*write access"),
        (TOKEN, f"{REMOTE}@typo", "no revision typo"),
        (TOKEN, "hf://acme/new@dev", "no repo acme/new"),
        (TOKEN, "hf://acme/a--b", "Cannot have --"),
    ],
)
def test_a_push_that_cannot_start_says_why(token, remote, message, hub, builder, repo, monkeypatch):
    builder.publish(*make_entry(revision="r2"))
    monkeypatch.setenv("HF_TOKEN", token or "")
    with pytest.raises(RemoteError, match=message):
        push(builder, remote)
    assert list(hub.repos) == [REPO]
    assert not hub.seen("commit")


def test_a_public_repo_needs_no_token(repo, entry, monkeypatch):
    repo.private = False
    monkeypatch.delenv("HF_TOKEN")
    assert list_remote(REMOTE) == [entry]


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("status", [409, 412, 429, 503])
def test_a_failed_commit_is_made_exactly_once(status, landed, hub, builder, entry):
    hub.fail("commit", status, landed=landed)
    report = push(builder, REMOTE)
    assert [each.id for each in report.transferred] == [entry.id]
    assert report.size_bytes == entry.size_bytes
    assert len(hub.seen("commit")) == (1 if landed else 2) + 1  # The last has the shortlists.
    assert len(hub.repos[REPO].commits) == 3
    assert list_remote(REMOTE) == [entry]


def test_a_push_that_loses_the_race_keeps_the_winner(hub, builder, node, entry):
    winner = node.publish(*make_entry(payload=b"another build"))

    def overtake(answer):
        push(node, REMOTE)
        return answer()

    hub.intercept("commit", overtake)
    assert len(push(builder, REMOTE).different) == 1
    assert list_remote(REMOTE) == [winner]


def test_a_push_gives_up_on_commits_that_always_fail(hub, builder, entry):
    hub.add_repo(REPO)
    hub.fail("commit", 503, times=ALWAYS)
    with pytest.raises(RemoteError, match=r"503.*Try again later"):
        push(builder, REMOTE)
    assert len(hub.seen("commit")) == 4


@pytest.mark.parametrize("route", ["info", "tree", "resolve", "download", "commit"])
def test_retry_after_is_obeyed(route, hub, builder, node, entry, waits):
    hub.fail(route, 429, headers={"Retry-After": 7})
    push(builder, REMOTE)
    pull(node, REMOTE, trust_unsigned=True)
    assert node.at(entry.key) == entry
    assert [int(seconds) for seconds in waits] == [7]


@pytest.mark.parametrize(
    ("route", "fault", "seconds"),
    [
        ("tree", {"headers": {"RateLimit": '"api";r=0;t=280'}}, 280),
        ("preupload", {"headers": {"RateLimit": '"api";r=0;t=45'}}, 45),
        ("commit", {"message": "Too many commits. You can retry this action in 17 minutes."}, 1020),
        ("commit", {"message": "Retry after 9 seconds. Retry this in about 1 hour."}, 3600),
    ],
)
def test_a_rate_limit_is_waited_out_with_a_countdown(
    route, fault, seconds, hub, builder, entry, waits, caplog
):
    caplog.set_level(logging.INFO, "warmpipe")
    hub.add_repo(REPO)
    hub.fail(route, 429, **fault)
    assert len(push(builder, REMOTE).transferred) == 1
    assert int(sum(waits)) == seconds
    shown = [int(text.split()[-2]) for text in caplog.messages if "resuming in" in text]
    assert shown == sorted(shown, reverse=True) and shown[0] == seconds + 1 and shown[-1] <= 10


def test_a_pull_resumes_after_many_rate_limits(hub, node, repo, entry, waits):
    hub.fail("download", 429, headers={"RateLimit": '"resolvers";r=0;t=300'}, times=5)
    pull(node, REMOTE, trust_unsigned=True)
    assert node.at(entry.key) == entry and int(sum(waits)) == 5 * 300


def test_a_gated_repo_gets_its_own_advice(hub, repo):
    hub.fail("tree", 403, headers={"X-Error-Code": "GatedRepo"})
    with pytest.raises(RemoteError, match=r"is gated\. Ask for access"):
        list_remote(REMOTE)


@pytest.mark.parametrize("error", [RuntimeError("Data processing error"), ConnectionError("CAS")])
def test_an_error_of_xets_own_is_retried(error, hub, builder, entry, monkeypatch):
    send, errors = HfApi.preupload_lfs_files, [error]

    def flaky(*args, **kwargs):
        if errors:
            raise errors.pop()
        return send(*args, **kwargs)

    monkeypatch.setattr(HfApi, "preupload_lfs_files", flaky)
    assert len(push(builder, REMOTE).transferred) == 1 and not errors


def test_one_pattern_stands_for_all_blobs_in_gitattributes(hub, builder, entry):
    lfs = b" filter=lfs diff=lfs merge=lfs -text\n"
    repo = hub.add_repo(REPO)
    repo.commit({".gitattributes": b"*.gz" + lfs + b"v1/blobs/ab/abcd" + lfs})
    push(builder, REMOTE)
    assert repo.files[".gitattributes"] == b"*.gz" + lfs + b"v1/blobs/**" + lfs
    builder.publish(*make_entry(revision="r2"))
    push(builder, REMOTE)
    assert b".gitattributes" not in hub.seen("commit")[-1].body


def test_a_crowded_repo_is_warned_of(builder, repo, monkeypatch, warnings_logged):
    monkeypatch.setattr("warmpipe.remote.sync.pushing.CROWDED_REPO_FILES", 3)
    push(builder, REMOTE, trust_unsigned=True)
    assert ["prune --remote" in text for text in warnings_logged()] == [True]


def test_a_client_without_buckets_says_so(hub, monkeypatch):
    monkeypatch.setattr(hub_client, "HAS_BUCKETS", False)
    with pytest.raises(RemoteError, match=r"needs huggingface_hub 1\.5"):
        list_remote("hf://buckets/acme/graphs")


def test_a_listing_does_not_sit_out_an_hour(hub, repo, waits):
    hub.fail("tree", 429, headers={"Retry-After": 3600})
    with pytest.raises(RemoteError, match="Try again in 3600 s"):
        list_remote(REMOTE)
    assert waits == []


@pytest.mark.parametrize("status", [403, 404, 503])
@pytest.mark.parametrize("route", ["tree", "resolve", "download"])
def test_a_failure_is_not_taken_for_absence(route, status, hub, node, repo):
    hub.fail(route, status, times=ALWAYS)
    with pytest.raises(RemoteError, match=str(status)):
        pull(node, REMOTE, trust_unsigned=True)
    assert not node.root.exists()


@pytest.mark.parametrize("route", ["info", "tree"])
@pytest.mark.parametrize("body", [b"<html>Log in to the Wi-Fi</html>", b'{"id": "a/b"}'])
def test_a_server_that_is_no_hub_is_a_clear_error(route, body, hub, repo):
    hub.intercept(route, lambda _: Reply(body=body))
    with pytest.raises(RemoteError, match=REMOTE):
        list_remote(REMOTE)


def test_a_cut_download_is_repeated(hub, node, repo, entry):
    hub.cut()
    pull(node, REMOTE, trust_unsigned=True)
    assert node.read(entry) == make_entry()[1]
    assert len(hub.seen("download")) == 2


def test_an_interrupted_pull_resumes(hub, builder, node, repo):
    for name in "abc":
        builder.publish(*make_entry(component=name))
    push(builder, REMOTE)
    last = list_remote(REMOTE)[-1]
    hub.cut(times=ALWAYS, matching=last.blobs["package"].digest)
    with pytest.raises(RemoteError, match="connection"):
        pull(node, REMOTE, trust_unsigned=True)
    assert len([node.read(manifest) for manifest in node.scan("")]) == 3

    hub.heal()
    hub.requests.clear()
    assert [each.id for each in pull(node, REMOTE, trust_unsigned=True).transferred] == [last.id]
    assert len(hub.seen("resolve", "v1/blobs")) == 1


def test_corrupt_bytes_do_not_spoil_the_next_pull(hub, node, repo, entry):
    hub.corrupt(times=2)
    with pytest.raises(CorruptArtifact, match="hash to"):
        pull(node, REMOTE, trust_unsigned=True)
    assert not node.root.exists()
    pull(node, REMOTE, trust_unsigned=True)
    assert node.read(entry) == make_entry()[1]


@pytest.mark.parametrize("route", ["info", "create", "commit", "tree", "download"])
def test_a_server_that_never_answers_times_out(route, hub, builder, node, entry, monkeypatch):
    monkeypatch.setenv("WARMPIPE_REMOTE_TIMEOUT", "0.3")
    hub.hang(route)
    with pytest.raises(retries.RemoteTimeout, match="WARMPIPE_REMOTE_TIMEOUT"):
        push(builder, REMOTE)
        pull(node, REMOTE, trust_unsigned=True)
    assert not node.root.exists()


def test_offline_asks_nothing(hub, repo, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(RemoteError, match="HF_HUB_OFFLINE"):
        list_remote(REMOTE)
    assert hub.requests == []


@pytest.mark.parametrize("token", [TOKEN, f"{TOKEN}\x7f", f"{TOKEN}é"], ids=["echo", "del", "é"])
def test_the_token_reaches_no_log_or_traceback(token, hub, builder, entry, caplog, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    caplog.set_level(logging.DEBUG, "warmpipe")
    caplog.set_level(logging.DEBUG, "huggingface_hub")
    hub.fail("commit", 400, message=f"bad header Bearer {TOKEN}")
    with pytest.raises(RemoteError, match="token") as caught:
        push(builder, REMOTE)
    assert TOKEN not in caplog.text + "".join(traceback.format_exception(caught.value))


def test_a_reply_cannot_lead_the_token_or_a_path_elsewhere(hub, node, repo, entry):
    with FakeHub() as elsewhere:
        elsewhere.intercept("resolve", lambda _: Reply(body=make_entry()[1]["package"]))
        moved = Reply(302, b"", {"Location": f"{elsewhere.url}/a/b/resolve/main/c"})
        hub.intercept("resolve", lambda _: moved, matching=entry.blobs["package"].digest)
        page = json.dumps([{"type": "file", "path": "v1/entries/../../../x.json", "size": 1}])
        link = f'<{elsewhere.url}/api/models/a/b/tree/main?recursive=true>; rel="next"'
        hub.intercept("tree", lambda _: Reply(body=page.encode(), headers={"Link": link}))
        pull(node, REMOTE, trust_unsigned=True)
    assert node.at(entry.key) == entry
    assert [(each.route, each.token) for each in elsewhere.requests] == [("resolve", None)]
    assert not hub.seen("resolve", "x.json")


@only(FLAT[0])
def test_a_batch_that_fails_in_part_is_repeated(site, builder, node, entry):
    failures = [json_reply({"failed": [{"path": "a blob", "error": "busy"}]})]

    def fail_for_blobs(answer):
        is_of_blobs = b"v1/blobs" in site.server.seen("bucket_batch")[-1].body
        return failures.pop() if failures and is_of_blobs else answer()

    site.server.intercept("bucket_batch", fail_for_blobs, times=ALWAYS)
    push(builder, site.address)
    assert len(pull(node, site.address, trust_unsigned=True).transferred) == 1 and not failures


@only(FLAT[0])
def test_a_removal_from_a_bucket_needs_no_copy_which_older_clients_lack(site, builder, entry):
    push(builder, site.address)
    Cache(builder.root).remove(entry.id, remote=site.address)
    assert site.files == {}
    assert not any(b"copyFile" in request.body for request in site.server.requests)


@only(FLAT[0])
def test_a_read_token_pulls_from_a_bucket_quietly(site, builder, node, entry, monkeypatch, capfd):
    push(builder, site.address)
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    assert len(pull(node, site.address, trust_unsigned=True).transferred) == 1
    assert capfd.readouterr() == ("", "")
    builder.publish(*make_entry(revision="r2"))
    with pytest.raises(RemoteError, match=r"403.*write access"):
        push(builder, site.address)


@pytest.fixture
def xet(hub, monkeypatch):
    """Turns on Xet and the client's progress bars. Gives a file to upload."""
    if not hub_client.HAS_BUCKETS:
        pytest.skip("this client's Xet needs a server")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.expect_through_xet(b"\0binary")
    before = dict(progress_bar_states)
    utils.enable_progress_bars()
    yield {"v1/blobs/a": b"\0binary"}
    progress_bar_states.clear()
    progress_bar_states.update(before)


@only("hub", FLAT[0])
def test_an_upload_through_xet_draws_no_bar(site, xet, capfd):
    site.change({})
    opener(site.address, push=True)().change(xet)
    assert any("xet-write-token" in request.url for request in site.server.requests)
    assert site.files == xet
    assert capfd.readouterr() == ("", "")


@only(FLAT[0])
def test_uploads_that_overlap_leave_the_programs_own_bars_as_they_are(site, xet, capfd):
    def bars_that_are_off():
        return [name for name in (None, "peft") if utils.are_progress_bars_disabled(name)]

    def look(answer):
        under_way.wait(60)
        during.append(bars_that_are_off())
        return answer()

    under_way, during = threading.Barrier(2), []
    utils.disable_progress_bars("peft")
    site.change({})
    site.server.intercept("bucket_batch", look, times=2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(opener(site.address)().change, [xet, xet]))
    assert [*during, bars_that_are_off()] == [["peft"]] * 3
    assert capfd.readouterr() == ("", "")
