"""Paths as users give them to the library."""

import pytest

import warmpipe
from support.fleet import reading
from warmpipe import Cache, UsageError
from warmpipe.system import settings

USES = {
    "Cache": Cache,
    "attach": lambda path: warmpipe.attach(object(), cache_dir=path),
    "save_pipe": lambda path: warmpipe.save_pipe(object(), path),
    "load_pipe": lambda path: warmpipe.load_pipe(object(), path),
    "remotes": lambda path: reading([path]),
    "sign_key": lambda path: Cache().push("share", sign_key=path),
    "trust_keys": lambda path: Cache().pull("share", trust_keys=[path]),
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("WARMPIPE_CACHE_DIR", "~/cache")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("~nosuchuser/x", "'~nosuchuser', and there is no such user"),
        ("~" + "x" * 4000, "no such user"),
        ("~\ud800", "no such user"),
        ("x" * 5000, "at most 4096"),
        ("a\0b", "is not a"),
        (" ", "is empty|is not a remote"),
    ],
    ids=["nobody", "long name", "surrogate", "long", "NUL", "blank"],
)
def test_a_bad_path_is_refused(use, path, message):
    with pytest.raises(UsageError, match=message) as raised:
        USES[use](path)
    assert len(str(raised.value)) < 200


def test_the_temporary_folder_of_nobody_is_refused(monkeypatch):
    monkeypatch.setenv("WARMPIPE_TMPDIR", "~nosuchuser")
    with pytest.raises(UsageError, match="WARMPIPE_TMPDIR starts with '~nosuchuser'"):
        settings.temp_dir()


def test_an_empty_cache_dir_is_the_default_cache(tmp_path):
    assert Cache("").dir == Cache().dir == tmp_path / "home/cache"


def test_a_name_with_a_tilde_can_be_given(tmp_path):
    assert Cache(settings.path("./~name", "--cache-dir")).dir == tmp_path / "~name"
