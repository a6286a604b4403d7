"""What builds share is made once, and is used only while it is whole and current."""

import errno
import fcntl
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import warmpipe
from support.forks import failing
from warmpipe.system import prebuilt


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMPIPE_PREBUILT_DIR", str(tmp_path / "kept"))
    return tmp_path / "kept"


@pytest.fixture
def obtain(tmp_path, home):
    """Gets a file as a new compiler process would. Returns whether it had to be made."""
    source = tmp_path / "header.h"
    source.write_text("one")

    def obtain(recipe="g++ 12", seconds=0):
        target, made = tmp_path / os.urandom(8).hex(), []

        def make():
            time.sleep(seconds)
            made.append(target.write_text(f"{recipe} of {source.read_text()}"))
            return [str(source)]

        assert prebuilt.obtain(recipe, target, make) == [str(source)]
        assert target.read_text() == f"{recipe} of {source.read_text()}"
        return bool(made)

    return obtain


def kept_file(home):
    (path,) = (path for path in home.iterdir() if not path.suffix)
    return path


def test_each_recipe_is_made_once(obtain):
    assert [obtain(), obtain(), obtain("g++ 13"), obtain()] == [True, False, True, False]


def test_of_those_that_need_it_at_once_one_makes_it(obtain):
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda _: obtain(seconds=0.2), range(4))) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda home: kept_file(home).write_text("g++ 12 of owe"),
        lambda home: kept_file(home).unlink(),
        lambda home: kept_file(home).with_suffix(".json").write_text('{"digest": '),
        lambda home: (home.parent / "header.h").write_text("another"),
    ],
    ids=["damaged", "missing", "damaged record", "changed source"],
)
def test_a_file_that_is_not_right_is_made_again(obtain, home, change):
    obtain()
    change(home)
    assert [obtain(), obtain()] == [True, False]


def test_a_folder_that_others_can_write_is_not_used(obtain, home):
    obtain()
    home.chmod(0o777)
    assert [obtain(), obtain()] == [True, True]
    assert prebuilt.prune(0) == []


@pytest.mark.parametrize("setting", ["off", "/dev/null/kept"])
def test_with_no_folder_nothing_is_kept(obtain, home, monkeypatch, setting):
    monkeypatch.setenv("WARMPIPE_PREBUILT_DIR", setting)
    assert [obtain(), obtain()] == [True, True]
    assert not home.exists()


def test_where_locks_do_not_work_nobody_waits_for_one(obtain, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    monkeypatch.setattr(time, "sleep", lambda seconds: seconds and pytest.fail("it waited"))
    assert [obtain(), obtain()] == [True, False]


@pytest.mark.parametrize("trouble", ["little room", "quota"])
def test_a_copy_that_does_not_fit_is_not_kept(obtain, home, monkeypatch, trouble):
    def copy_half(source, target):
        target.write_text("g++")
        failing(errno.EDQUOT)()

    monkeypatch.setattr(os, "link", failing(errno.EXDEV))
    if trouble == "quota":
        monkeypatch.setattr(shutil, "copyfile", copy_half)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1 << 20))
    assert [obtain(), obtain()] == [True, True]
    assert sum(path.stat().st_size for path in home.iterdir()) == 0


def test_the_least_recently_used_makes_room(obtain, home, monkeypatch):
    obtain("a")
    monkeypatch.setattr(prebuilt, "MAX_BYTES", 2 * sum(p.stat().st_size for p in home.iterdir()))
    for recipe in "bac":
        time.sleep(0.02)
        obtain(recipe)
    assert [obtain("a"), obtain("c"), obtain("b")] == [False, False, True]


def test_it_is_pruned_with_the_cache(obtain, home, tmp_path):
    obtain()
    (home / "notes.txt").write_text("not ours")
    cache = warmpipe.Cache(tmp_path / "cache")
    assert cache.prune(older_than="1d").header_bytes == 0
    assert cache.prune(filters=["dtype=float16"]).header_bytes == 0
    foreseen = cache.prune(all=True, dry_run=True)
    assert not obtain()
    assert cache.prune(all=True).freed_bytes == foreseen.freed_bytes > 0
    assert [path.name for path in home.iterdir()] == ["notes.txt"]
