"""The commands that show and tidy a cache, as real processes."""

import os
import pty
import re
import signal
import subprocess

import pytest

from support.command import COMMAND, Cachectl
from support.folders import add, package_file, snapshot, temporaries
from warmpipe.cache import Cache
from warmpipe.cli.app import app
from warmpipe.keys.manifest import labelled
from warmpipe.store import Store
from warmpipe.store.upkeep.folder import upkeep_lock

HOSTILE = "[red]x[/] :smile: \x1b[2J\x9b\n\u202e"


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "my cache")


@pytest.fixture
def cachectl(store):
    return Cachectl(store.root)


@pytest.fixture
def terminal():
    keyboard, device = pty.openpty()
    yield keyboard, device
    os.close(keyboard)
    os.close(device)


def ids(store):
    return {manifest.id for manifest in store.scan("")}


def test_list(store, cachectl):
    assert cachectl.json("list") == []
    old = add(store, days_unused=3, payload=bytes(2000))
    new = add(store, dtype="float16", force_upcast=True)
    done = cachectl("ls")
    heading, first, second = done.stdout.splitlines()
    assert heading.split()[:3] == ["ID", "MODEL", "COMPONENT"]
    assert first.split()[:5] == [new.id[:8], "acme/tiny", "unet", "float16", "[1,4,8,8]"]
    assert second.endswith("2.3 kB  3 days")
    assert done.stderr == f"2 entries in {store.root}, 2.6 kB in all\n"
    assert cachectl("list", "-q", "--sort", "size").stdout.split() == [old.id, new.id]
    (entry,) = cachectl.json("list", "--filter", "dtype=fp16")
    assert entry.pop("last_used") >= entry.pop("created")[:19]
    assert len(entry.pop("content")) == 64
    assert entry == {
        "id": new.id,
        "model": "acme/tiny",
        "revision": "r1",
        "component": "unet",
        "dtype": "float16",
        "inputs": {"sample": "float16 [1, 4, 8, 8]"},
        "torch_version": "2.13.0+cpu",
        "force_upcast": True,
        "device": "cpu",
        "size_bytes": new.size_bytes,
        "pinned": False,
        "mode": "default",
        "diffusers_version": "0.43.0",
        "peft_version": None,
        "dynamic": False,
        **dict.fromkeys(("width", "height", "frames", "batch", "guidance", "lora")),
    }


def test_pixels_frames_and_batch_are_listed_and_filtered(store, cachectl):
    sizes = {"width": 832, "height": 480, "frames": 81, "batch": 2}
    video = add(store, model=labelled("acme/video", sizes), shape=(2, 4, 21, 8, 8))
    square = add(store, model=labelled("acme/tiny", {"width": 64, "height": 64}), revision="r2")
    add(store, revision="unknown sizes")
    assert " 832x480 81f b2 " in cachectl("list").stdout
    for test, passing in {"size=832x480": video, "frames>17": video, "width<100": square}.items():
        assert cachectl("list", "-q", "--filter", test).stdout.split() == [passing.id]


def test_list_and_show_read_a_remote(store, tmp_path):
    manifest = add(store)
    elsewhere = Cachectl(tmp_path / "elsewhere")
    assert elsewhere("list", "--remote", store.root, "-q").stdout.split() == [manifest.id]
    assert elsewhere.json("show", manifest.id[:8], "--remote", store.root)["id"] == manifest.id


def test_list_imports_no_torch_and_passes_over_a_bad_manifest(store, cachectl):
    good, bad = add(store), add(store, revision="r2")
    store.tree.manifest(bad.key).write_text("{")
    done = cachectl("list", "-q", PYTHONPROFILEIMPORTTIME="1")
    assert done.stdout.split() == [good.id]
    assert f"warning: entry {bad.id[:8]} is damaged" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "diffusers", "huggingface_hub", "filelock"}


def test_a_manifests_text_stays_text(store, cachectl):
    odd, plain = add(store, model=HOSTILE, component=HOSTILE, revision=HOSTILE), add(store)
    for command in (["list"], ["show", odd.id], ["diff", odd.id, plain.id], ["list", "--json"]):
        output = cachectl(*command).stdout
        assert ("[red]x[/]" if command == ["list"] else "[red]x[/] :smile:") in output
        assert output.replace("\n", "").isprintable()
    assert cachectl.json("show", odd.id)["model"] == HOSTILE


def test_a_list_fits_100_columns(store, cachectl):
    add(store, model="acme/" + "long" * 30 + "-v2", component="transformer_blocks." * 5)
    lines = cachectl("list").stdout.splitlines()
    assert max(map(len, lines)) <= 100 and "-v2" in lines[1]


def test_show_and_diff(store, cachectl):
    zeros, circular = add(store), add(store, padding_mode="circular", shape=(2, 4, 8, 8))
    shown = [line.split() for line in cachectl("show", zeros.id[:8]).stdout.splitlines()]
    assert ["torch", "version", "2.13.0+cpu"] in shown
    digests = zeros.id, zeros.key.module.structure, zeros.blobs["package"].digest
    assert not any(digest in line for digest in digests for line in shown)
    assert all(digest in cachectl("show", zeros.id, "--digests").stdout for digest in digests)
    assert cachectl.json("show", zeros.id)["key"]["module"]["dtype"] == "float32"
    assert cachectl("diff", zeros.id[:8], circular.id[:8]).stdout.splitlines() == [
        f"FIELD              {zeros.id[:8]}                     {circular.id[:8]}",
        "input sample       float32 [1, 4, 8, 8] on cpu  float32 [2, 4, 8, 8] on cpu",
        "conv.padding_mode  'zeros'                      'circular'",
    ]
    assert cachectl.json("diff", zeros.id, zeros.id) == []


def test_dir(store, cachectl, tmp_path):
    assert cachectl("dir").stdout == f"{store.root}\n"
    assert cachectl.json("dir", "--cache-dir", tmp_path) == str(tmp_path)
    assert not store.root.exists()


def test_prune_deletes_nothing_unasked(store, cachectl):
    old, new = add(store, days_unused=40), add(store, shape=(2,))
    before = snapshot(store.root)
    assert "Add --yes" in cachectl("prune", "--all", status=2).stderr
    report = cachectl.json("prune", "--older-than", "2 weeks", "--dry-run", "--yes")
    assert [entry["id"] for entry in report["removed"]] == [old.id]
    assert snapshot(store.root) == before
    assert "Removed 1 entry" in cachectl("prune", "--older-than", "30d", "-y").stderr
    assert ids(store) == {new.id}


@pytest.mark.parametrize(("answer", "status"), [("y", 0), ("", 1)])
def test_prune_asks_on_a_terminal_and_removes_only_what_it_showed(
    store, cachectl, terminal, answer, status
):
    shown = add(store)
    command = [*COMMAND, "prune", "--all"]
    with subprocess.Popen(
        command, env=cachectl.env, stdin=terminal[1], stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stderr.readline().startswith("Would remove 1 entry")
        later = add(store, revision="r2")
        os.write(terminal[0], f"{answer}\n".encode())
        assert process.wait(60) == status
    assert ids(store) == ({later.id} if answer else {later.id, shown.id})


def test_pin_unpin_and_rm(store, cachectl):
    manifest = add(store)
    assert cachectl.json("pin", manifest.id[:6]) == [manifest.id]
    assert "still over that size" in cachectl("prune", "--max-size", "1 b", "--yes").stderr
    assert "cachectl unpin" in cachectl("rm", manifest.id[:6], status=2).stderr
    cachectl("unpin", manifest.id[:6])
    assert cachectl.json("rm", manifest.id[:6])["freed_bytes"] == manifest.size_bytes
    assert ids(store) == set()


def test_verify(store, cachectl):
    manifest = add(store)
    package_file(store, manifest).write_bytes(b"cut")
    done = cachectl("verify", status=1)
    assert done.stdout.startswith(f"entry {manifest.id[:8]}: blob")
    assert "--repair" in done.stderr
    assert cachectl("verify", "--repair").stdout.endswith("(set aside)\n")
    assert cachectl.json("verify")["problems"] == []


def test_stats(store, cachectl):
    add(store)
    for _ in range(3):
        store.count("hit", seconds=100)
    store.count("miss", reason='a "quoted" shape')
    Cache(store.root).stats()
    rows = [line.split() for line in cachectl("stats").stdout.splitlines()]
    assert ["hit", "rate", "75.0%"] in rows
    assert ["time", "saved", "5", "minutes"] in rows
    assert cachectl.json("stats")["miss_reasons"] == {'a "quoted" shape': 1}
    assert set(cachectl("stats", "--prometheus").stdout.splitlines()) >= {
        "# TYPE warmpipe_hits_total counter",
        "warmpipe_hits_total 3",
        'warmpipe_misses_total{reason="a \\"quoted\\" shape"} 1',
        "warmpipe_saved_seconds_total 300.0",
    }


def test_doctor(store, cachectl, tmp_path):
    add(store)
    checks = {check["name"]: check for check in cachectl.json("doctor", CXX="/bin/false")}
    assert checks["compiler"]["status"] == "warning"
    assert {checks[name]["status"] for name in ("permissions", "locks", "format")} == {"ok"}
    assert temporaries(store.root) == []
    store.root.chmod(0o777)
    (tmp_path / "file").touch()
    output = cachectl("doctor", status=1, WARMPIPE_TMPDIR=str(tmp_path / "file")).stdout
    assert "chmod -R o-w" in output
    assert "Set WARMPIPE_TMPDIR" in output


@pytest.mark.parametrize(("option", "cause"), [("noexec", "noexec"), ("size=8k", "nearly full")])
def test_doctor_names_a_temporary_folder_that_is_noexec_or_full(cachectl, tmp_path, option, cause):
    script = f'mount -t tmpfs -o {option} none "$WARMPIPE_TMPDIR" && echo mounted && exec "$@"'
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, "sh", *COMMAND, "doctor"],
        env=cachectl.env | {"WARMPIPE_TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    if not done.stdout.startswith("mounted"):
        pytest.skip("can't mount in a namespace of its own")
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("error"))
    assert cause in line
    assert "Set WARMPIPE_TMPDIR" in line
    assert done.returncode == 1


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["show", "f00d"], 1, "there is no entry 'f00d'"),
        (["list", "--filter", "dtpye=fp16"], 2, "Did you mean 'dtype'?"),
        (["prune", "--max-size", "big"], 2, "'big' is not a size"),
        (["list", "--cache-dir", os.devnull], 1, "can't read the cache"),
        (["list", "--colour"], 2, "No such option"),
    ],
)
def test_a_mistake_gets_a_message(cachectl, arguments, status, message):
    done = cachectl(*arguments, status=status)
    assert message in done.stderr
    assert done.stdout == ""


def test_version_and_completion(store, cachectl):
    def completed(words):
        typed = {"COMP_WORDS": f"cachectl {words}", "COMP_CWORD": len(words.split())}
        lines = cachectl(_CACHECTL_COMPLETE="bash_complete", **typed).stdout.split()
        return [line.removeprefix("plain,") for line in lines if line.startswith("plain,")]

    assert cachectl("--version").stdout.startswith("cachectl (warmpipe) 0.")
    entry = add(store)
    assert completed("prune --ol") == ["--older-than"]
    assert [entry.id.startswith(each) for each in completed(f"show {entry.id[:2]}")] == [True]
    assert completed("rm acme/") == completed("build acme/") == ["acme/tiny"]


def test_every_command_has_an_example_and_takes_the_common_options():
    commands = app.commands
    assert len(commands) >= 16
    for name, command in commands.items():
        assert "Example" in command.help
        options = {option for parameter in command.params for option in parameter.opts}
        assert name in ("keygen", "run") or options >= {"--cache-dir", "--json"}


def test_no_color(store, cachectl):
    add(store)
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}
    assert "\x1b[" in cachectl("list", **terminal).stdout
    assert "\x1b[" not in cachectl("list", **terminal | {"NO_COLOR": "1"}).stdout


def test_doctor_accepts_a_read_only_mount(store, cachectl):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("this user can't mount")
    add(store)
    script = 'mount --bind -o ro "$WARMPIPE_CACHE_DIR" "$WARMPIPE_CACHE_DIR" && "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, "sh", *COMMAND, "doctor"]
    report = subprocess.check_output(command, env=cachectl.env, text=True)
    assert re.search("ok +permissions +mounted read-only", report)


@pytest.mark.parametrize("options", [[], ["--json"], ["--quiet"]])
def test_a_closed_pipe_is_quiet(store, cachectl, options):
    add(store)
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "list", *options]
    done = subprocess.run(command, env=cachectl.env, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing_behind(store, cachectl, number):
    manifest = add(store)
    with (
        upkeep_lock(store.tree, timeout=0),
        subprocess.Popen(
            [*COMMAND, "rm", manifest.id],
            env=cachectl.env,
            stderr=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        assert process.stderr.readline().startswith(f"waiting: process {os.getpid()}")
        process.send_signal(number)
        assert process.wait(60) == 128 + number
        assert process.stderr.read().strip() == ""
    assert ids(store) == {manifest.id}
    assert temporaries(store.root) == []
