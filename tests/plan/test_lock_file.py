"""Lock files, as people save and merge them, and the commands that take one."""

import codecs
import json
import re
import tomllib
from importlib.metadata import version
from pathlib import Path

import diffusers
import pytest
import torch
from msgspec.structs import asdict, replace

import warmpipe
from support import scripts
from support.command import Cachectl
from support.entries import make_entry
from support.forks import failing
from support.schemas import validator
from warmpipe import UsageError
from warmpipe.graph.device import without_torch
from warmpipe.graph.device.machine import machine_key
from warmpipe.keys import retired
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.recipe import recipe_for
from warmpipe.plan import lock_file, locked_entries
from warmpipe.plan.lock_file import read_lock_file, write_lock_file
from warmpipe.store import Store

HERE = machine_key(torch.device("cpu"))


def entry(batch, payload=None, **fields):
    """A stand-in entry that fits this machine, unless `fields` say otherwise."""
    fields = {"libraries": {"diffusers": diffusers.__version__}, **asdict(HERE), **fields}
    manifest, blobs = make_entry(shape=(batch, 4), payload=payload, **fields)
    key = replace(manifest.key, recipe=recipe_for("default"))
    return Manifest.create(key, blobs, model="acme/tiny", build_seconds=1), blobs


def filled(folder, *entries):
    for each in entries:
        Store(folder).publish(*each)
    return Cachectl(folder)


def contents(folder):
    return {each.content for each in warmpipe.Cache(folder).entries()}


@pytest.fixture
def lock(tmp_path):
    write_lock_file(path := tmp_path / "warmpipe.lock", [entry(1)[0], entry(2)[0]])
    return path


def test_the_text_is_stable_and_a_new_entry_only_adds_lines(lock):
    text = lock.read_text()
    validator("lock").validate(tomllib.loads(text))
    assert 'component = "unet", dtype = "float32", inputs = "sample float32 [2, 4]"' in text
    write_lock_file(lock, [entry(2)[0], entry(1)[0]])
    assert lock.read_text() == text
    write_lock_file(lock, [entry(batch)[0] for batch in (3, 1, 2)])
    assert lock.read_text().startswith(text.removesuffix("]\n"))
    lock_file.require_replaceable(lock)


def test_an_entry_is_one_line_whatever_its_model_is_called(lock):
    (plain, blobs), name = entry(1), 'a "b"\n\\ \x7f\N{SNOWMAN} }'
    manifest = Manifest.create(plain.key, blobs, model=name, build_seconds=1)
    write_lock_file(lock, [manifest])
    (line,) = [line for line in lock.read_text().split("\n") if "model" in line]
    assert manifest.content in line
    assert read_lock_file(lock)[manifest.id].model == name


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.upper().encode(),
        lambda text: text.replace('= "', '= " ').encode(),
        lambda text: re.sub(r"(?m)^  {.*\n", r"\g<0>\g<0>", text).encode(),  # Each entry twice.
    ],
)
def test_one_lock_file_in_many_forms(lock, save):
    expected = [each[:3] for each in read_lock_file(lock).values()]
    lock.write_bytes(save(lock.read_text()))
    assert [each[:3] for each in read_lock_file(lock).values()] == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: f"<<<<<<< ours\n{text}=======\n>>>>>>> theirs\n", "merge conflict"),
        (lambda text: text.replace("content", "contents"), "Did you mean 'content'"),
        (
            lambda text: text.replace(entry(2)[0].content, "12"),
            "number 2: its content .* malformed",
        ),
        (lambda text: text.replace('folder = "', 'folder = "../'), "its folder is"),
        (lambda text: text.replace("format = 1", "format = 2"), "Upgrade warmpipe"),
        (lambda text: "", "has no entry"),
        (lambda text: '[[build]]\nmodel = "a/b"', "it is a plan"),
        (lambda text: text + "#" * lock_file.MAX_LOCK_BYTES, "larger than"),
        (lambda text: "[[entry]]\n" * (lock_file.MAX_ENTRIES + 1), "more than 5000"),
        (
            lambda text: text.replace(entry(2)[0].id, entry(1)[0].id),
            "twice, with different contents",
        ),
    ],
)
def test_a_bad_lock_file_is_refused_with_its_cause(lock, edit, message):
    lock.write_text(edit(lock.read_text()))
    with pytest.raises(UsageError, match=message):
        read_lock_file(lock)


def test_build_replaces_no_other_file(tmp_path):
    (plan := tmp_path / "plan.toml").write_text('[[build]]\nmodel = "a/b"')
    done = scripts.cachectl("build", "--plan", plan, "--lock", plan, status=2)
    assert "is not a lock file" in done.stderr


def test_the_machine_is_known_without_torch(lock, tmp_path):
    assert without_torch.machines("cpu") == [HERE]
    cachectl = filled(tmp_path / "cache", entry(1), entry(2))
    done = cachectl("check", "--lock", lock, PYTHONPROFILEIMPORTTIME=1)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "warmpipe.plan.lock_file" in imported
    assert not imported & {"torch", "diffusers", "numpy"}
    assert "2 graphs ready" in done.stderr


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"torch_version": "1.0.0"}, "torch version"),
        ({"libc": "glibc 9.99"}, "libc"),
        ({"libraries": {"diffusers": "0.1.0"}}, "diffusers version"),
    ],
)
def test_check_names_the_field_that_differs(fields, field, tmp_path):
    filled(tmp_path, other := entry(1, **fields))
    write_lock_file(tmp_path / "lock", [other[0]])
    ((_, problem),) = locked_entries.problems(Store(tmp_path), read_lock_file(tmp_path / "lock"))
    assert [difference.field for difference in problem.differences] == [field]


def test_check_compares_the_packages_that_a_call_reads(tmp_path):
    read = (
        "code of PIL.Image:open",
        "value of app:SCALE",
        "value of diffusers.utils:USE_PEFT_BACKEND",
    )
    needed = [retired.MARK, *(["==", name, 1] for name in read)]
    filled(tmp_path, reading := entry(1, conditions=needed))
    write_lock_file(lock := tmp_path / "lock", [reading[0]])
    validator("lock").validate(document := tomllib.loads(text := lock.read_text()))
    assert document["entry"][0]["packages"] == {"PIL": version("pillow"), "peft": version("peft")}
    assert [*locked_entries.problems(Store(tmp_path), read_lock_file(lock))] == []
    lock.write_text(text.replace(f'peft = "{version("peft")}"', 'peft = "absent"'))
    ((_, problem),) = locked_entries.problems(Store(tmp_path), read_lock_file(lock))
    assert problem.differences == [("peft version", "absent", version("peft"))]


def test_check_names_a_graph_that_no_longer_serves(tmp_path):
    filled(tmp_path, earlier := entry(1, conditions=[["==", "value of app:SCALE", 1]]))
    write_lock_file(lock := tmp_path / "lock", [earlier[0]])
    ((_, problem),) = locked_entries.problems(Store(tmp_path), read_lock_file(lock))
    assert "An earlier release of warmpipe built it" in str(problem)


def test_check_finds_what_is_absent_damaged_or_another_build(tmp_path):
    wanted = [entry(1), entry(2), entry(3), entry(4), entry(5, cpu_level="x86-64-v9")]
    write_lock_file(lock := tmp_path / "lock", [manifest for manifest, _ in wanted])
    cachectl = filled(cache := tmp_path / "cache", entry(2, b"other"), *wanted[2:])
    Store(cache).tree.blob(wanted[2][0].blobs["package"].digest).write_bytes(b"damage")
    done = cachectl("check", "--lock", lock, "--json", status=1)
    result = json.loads(done.stdout)
    assert [graph["id"] for graph in result["graphs"]] == [wanted[3][0].id]
    assert [(p["error"], [d["field"] for d in p["differences"]]) for p in result["problems"]] == [
        ("CacheMiss", []),
        ("ArtifactMismatch", ["content"]),
        ("CorruptArtifact", []),
        ("ArtifactMismatch", ["cpu level"]),
    ]
    assert f"cpu level: built for x86-64-v9, and this node has {HERE.cpu_level}" in done.stderr


def test_push_and_pull_move_exactly_the_locked_builds(lock, tmp_path):
    locked, remote = {entry(1)[0].content, entry(2)[0].content}, tmp_path / "remote"
    builder = filled(tmp_path / "builder", entry(1), entry(2), entry(3))
    builder("keygen", tmp_path / "team")
    builder("push", remote, "--lock", lock, "--sign-key", tmp_path / "team")
    assert contents(remote) == locked
    filled(remote, entry(4))

    node = filled(tmp_path / "node", own := entry(2, b"built on the node"))
    assert "no trusted key" in node("pull", remote, "--lock", lock, status=1).stderr
    assert contents(tmp_path / "node") == {own[0].content}
    pull = "pull", remote, "--lock", lock, "--trust-key", tmp_path / "team.pub"
    assert "Would pull 2 entries" in node(*pull, "--dry-run").stderr
    assert (
        "can't hold all" in filled(tmp_path / "small")(*pull, status=1, WARMPIPE_MAX_SIZE=1).stderr
    )
    node(*pull)
    assert contents(tmp_path / "node") == locked
    assert warmpipe.Cache(tmp_path / "node").verify().ok


def test_another_build_in_the_remote_fails_both_push_and_pull(lock, tmp_path):
    filled(remote := tmp_path / "remote", entry(1), entry(2, b"other"))
    builder, node = filled(tmp_path / "builder", entry(1), entry(2)), filled(tmp_path / "node")
    assert "has other builds of" in builder("push", remote, "--lock", lock, status=1).stderr
    done = node("pull", remote, "--lock", lock, "--trust-unsigned", status=1)
    assert f"lacks the locked build of entry {entry(2)[0].id[:8]}" in done.stderr
    assert contents(tmp_path / "node") == {entry(1)[0].content}


def test_prune_spares_a_lock_file_and_pin_takes_one(lock, tmp_path):
    cachectl = filled(cache := tmp_path / "cache", entry(1), entry(2), entry(3))
    cachectl("prune", "--all", "--lock", lock, "--yes")
    assert contents(cache) == {entry(1)[0].content, entry(2)[0].content}
    assert cachectl.json("pin", "--lock", lock) == [*read_lock_file(lock)]
    assert warmpipe.Cache(cache).prune(all=True).removed == []
    cachectl("unpin", "--lock", lock)
    assert len(warmpipe.Cache(cache).prune(all=True).removed) == 2


def test_a_lock_file_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "write_bytes", failing())
    with pytest.raises(OSError, match=r"No space left on device: .*warmpipe\.lock"):
        write_lock_file(tmp_path / "warmpipe.lock", [entry(1)[0]])
