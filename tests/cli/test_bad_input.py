"""Absurd input gets a short refusal, in little memory."""

import resource
import subprocess

import pytest

from support.command import COMMAND
from support.scripts import environment

PLAN = '[[build]]\nmodel = "acme/sd"\n'
NOBODY = "~nosuchuser/x"


@pytest.fixture
def refusal(tmp_path):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    def run(*words, **settings):
        before = list(tmp_path.iterdir())
        done = subprocess.run(
            [*COMMAND, *words],
            env=environment(**{"WARMPIPE_CACHE_DIR": tmp_path / "cache", **settings}),
            cwd=tmp_path,
            preexec_fn=cap_memory,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr[-2000:]
        assert len(done.stderr) < 400
        assert list(tmp_path.iterdir()) == before
        return done.stderr

    return run


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("call" + ".a" * 20_000 + " = 1", "line 3 has a key of more than 8 dotted parts"),
        (
            f"[build.call]\na = {[*range(10_000)]}\n" + "".join(f"k{n}=1\n" for n in range(50_000)),
            "50001 arguments. Give at most 100",
        ),
        ("batch = 0x" + "f" * 500_000, "a number of more than 100 characters: 'batch = 0xff"),
    ],
    ids=["dotted", "wide", "hexadecimal"],
)
def test_a_plan(refusal, tmp_path, lines, message):
    (tmp_path / "plan.toml").write_text(PLAN + lines)
    assert message in refusal("build", "--plan", "plan.toml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["build", "acme/sd", "--arg", "a=" + "[" * 2000], "nested more than 16 deep"),
        (["build", "acme/sd", "--arg", "a=" + "9" * 5000], "more than 100 characters"),
        (["build", "acme/sd", "--batch", "0x" + "f" * 5000], "from 1 to 1024"),
        (["build", NOBODY], "model starts with '~nosuchuser'"),
        (["check", "--plan", NOBODY], "--plan starts with '~nosuchuser'"),
        (["list", "--cache-dir", NOBODY], "--cache-dir starts with '~nosuchuser'"),
        (["push", NOBODY], "the remote starts with '~nosuchuser'"),
        (["keygen", NOBODY], "file starts with '~nosuchuser'"),
        (["prune", "--all", "--yes", "--cache-dir", ""], "--cache-dir is empty"),
        (["keygen", ""], "file is empty"),
        (["pull", "share", "--trust-key", ""], "the key file is empty"),
    ],
    ids=lambda value: " ".join(value)[:30] if isinstance(value, list) else "",
)
def test_an_argument(refusal, words, message):
    assert message in refusal(*words)


@pytest.mark.parametrize("name", ["WARMPIPE_CACHE_DIR", "WARMPIPE_TRUST_KEYS"])
def test_a_setting(refusal, name):
    assert "starts with '~nosuchuser'" in refusal("pull", "share", **{name: NOBODY})
